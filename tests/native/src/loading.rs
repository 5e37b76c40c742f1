//! Loading models: shards, load options, memory limits, and the refusal of corrupt or unsupported files.

use minnow_engine::{
    ErrorCode::*,
    arch::synthetic,
    format::TensorType,
    gguf::{Array, Header, Metadata, TensorInfo, read_header},
    random::Random,
};
use minnow_runtime::HeaderValidator;
use serde_json::{Value, json};

use crate::support::{assemble, assert_refused, generate, load, tensor_bytes, tiny_file, tiny_header};

fn with_edited_header(change: impl FnOnce(&mut Header)) -> Vec<u8> {
    let mut header = tiny_header();
    change(&mut header);
    synthetic::file(header, 1).unwrap()
}

fn split(file: &[u8], count: usize) -> Vec<Vec<u8>> {
    let whole = read_header(file).unwrap();
    let shard = |(number, tensors): (usize, &[TensorInfo])| {
        let mut metadata = if number == 0 { whole.metadata.clone() } else { Metadata::default() };
        metadata.set("split.no", number as u32);
        metadata.set("split.count", count as u32);
        metadata.set("split.tensors.count", whole.tensors.len() as u32);
        assemble(Header { metadata, tensors: tensors.to_vec() }, |name| {
            tensor_bytes(file, &whole, name).to_vec()
        })
    };
    whole.tensors.chunks(whole.tensors.len().div_ceil(count)).enumerate().map(shard).collect()
}

#[test]
fn shards_in_any_order_make_the_same_model() {
    let file = tiny_file();
    let parts = split(&file, 3);
    let answer = |shards: &[&[u8]]| {
        generate(
            &mut load(shards, Value::Null).unwrap(),
            json!("hi"),
            json!({ "maxTokens": 8, "logprobs": 2 }),
        )
        .unwrap()
        .logprobs
    };
    assert_eq!(answer(&[&parts[2], &parts[0], &parts[1]]), answer(&[&file]));
    assert_refused(load(&[&parts[0]], Value::Null), InvalidArgument, "stored in 3 file(s)");
    assert_refused(load(&[&parts[0], &parts[1], &parts[1]], Value::Null), InvalidArgument, "given twice");
    assert_refused(load(&[&parts[0], &parts[1][..900], &parts[2]], Value::Null), CorruptModel, "shard 2");
}

#[test]
fn models_that_cannot_run_are_refused_at_load() {
    let check = |change: fn(&mut Header), code, cause| {
        assert_refused(load(&[&with_edited_header(change)], Value::Null), code, cause)
    };
    check(|header| header.metadata.set("general.architecture", "mamba"), UnsupportedModel, "\"mamba\"");
    check(|header| header.metadata.set("tokenizer.ggml.model", "plamo2"), UnsupportedModel, "\"plamo2\"");
    check(|header| header.metadata.set("llama.rope.scaling.type", "dynamic"), UnsupportedModel, "dynamic");
    check(|header| header.metadata.set("llama.expert_count", 8), UnsupportedModel, "experts");
    check(|header| header.metadata.set("llama.attention.head_count", 0), CorruptModel, "head_count");
    check(|header| header.metadata.set("llama.attention.head_count_kv", 3), CorruptModel, "cannot share");
    check(|header| header.metadata.set("llama.block_count", 60_000_000), CorruptModel, "blk.2.attn_q");
    check(|header| header.metadata.set("llama.block_count", 1), UnsupportedModel, "blk.1.");
    check(|header| header.metadata.set("llama.embedding_length", "64"), CorruptModel, "embedding_length");
    check(|header| header.metadata.set("llama.feed_forward_length", 128), CorruptModel, "shape");
    check(
        |header| header.metadata.set("tokenizer.ggml.eos_token_id", 300),
        CorruptModel,
        "outside the vocabulary",
    );
    check(
        |header| header.metadata.set("tokenizer.ggml.token_type", Array::of_i32([1])),
        CorruptModel,
        "1 types",
    );
    check(|header| header.tensors.clear(), UnsupportedModel, "no weights");
    check(|header| drop(header.tensors.remove(4)), CorruptModel, "blk.0.attn_k.weight is missing");
    check(
        |header| {
            header.tensors[0] =
                TensorInfo::new("token_embd.weight".into(), vec![64, 280], TensorType::F16).unwrap()
        },
        CorruptModel,
        "only 280",
    );
}

#[test]
fn an_unknown_tensor_type_is_named() {
    let mut file = tiny_file();
    let name = b"token_embd.weight";
    let kind = file.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4 + 16;
    file[kind] = 42;
    assert_refused(load(&[&file], Value::Null), UnsupportedModel, "Q2_0");
}

#[test]
fn weights_that_are_not_finite_are_refused_at_load() {
    // No bytes make an NVFP4 weight infinite.
    for &kind in TensorType::ALL.iter().filter(|&&kind| kind != TensorType::NVFP4) {
        let mut file = synthetic::file(
            synthetic::header(&synthetic::shape(1, 256, 256, [2, 1], 16, 260), kind).unwrap(),
            1,
        )
        .unwrap();
        let header = read_header(&file).unwrap();
        let tensor = header.tensors.iter().find(|tensor| tensor.name == "blk.0.ffn_up.weight").unwrap();
        file[(tensor.offset + tensor.bytes) as usize - kind.block().1..][..kind.block().1].fill(0xff);
        assert_refused(load(&[&file], Value::Null), CorruptModel, "blk.0.ffn_up.weight");
    }
}

#[test]
fn corruption_anywhere_in_a_header_never_panics() {
    let file = tiny_file();
    let mut random = Random::new(7);
    let header_bytes = read_header(&file).unwrap().tensors[0].offset as usize;
    let mut refused = 0;
    let mut ran = 0;
    for trial in 0..4000 {
        let mut damaged = file.clone();
        // The vocabulary fills the middle, so the two ends get most of the trials.
        let at =
            [random.below(800), header_bytes - 1 - random.below(1300), random.below(header_bytes)][trial % 3];
        damaged[at] = [0, 1, 0x7f, 0xff, random.next_u64() as u8][random.below(5)];
        match load(&[&damaged], Value::Null)
            .and_then(|mut model| generate(&mut model, json!("é x"), json!({ "maxTokens": 2 })))
        {
            Ok(_) => ran += 1,
            Err(error) => {
                assert_ne!(error.code, Internal, "byte {at}: {error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 1000 && ran > 100, "{refused} refused, {ran} ran");
}

#[test]
fn load_options_are_checked() {
    let file = tiny_file();
    let check = |options, code, cause| assert_refused(load(&[&file], options), code, cause);
    check(json!({ "context_length": 5 }), InvalidArgument, "did you mean contextLength");
    check(json!({ "threads": 0 }), InvalidArgument, "threads must be a whole number from 1 to 256, not 0");
    check(json!({ "contextLength": 20_000 }), InvalidArgument, "at most 16384");
    check(json!({ "backend": "cuda" }), InvalidArgument, "backend");
    check(json!({ "backend": "webgpu" }), BackendUnavailable, "WebGPU");
    check(json!({ "backend": "webgpu", "gpuLayers": 0 }), InvalidArgument, "gpuLayers");
    check(json!({ "sha256": "abc" }), InvalidArgument, "64 hex digits");
    check(json!({ "adapters": ["a", "a"] }), InvalidArgument, "same name");
    check(json!({ "chatTemplate": "{% if" }), Template, "line 1: a tag is not closed");
    check(json!({ "memoryLimit": 1_000_000 }), OutOfMemory, "memoryLimit is 1 MB");
}

#[test]
fn a_memory_limit_shortens_only_the_default_context() {
    let file = tiny_file();
    let limit = (32 << 20) + load(&[&file], Value::Null).unwrap().loaded.weight_bytes + 1000 * 256;
    assert_eq!(load(&[&file], Value::Null).unwrap().loaded.placement.context_length, 4096);
    assert_eq!(
        load(&[&file], json!({ "memoryLimit": limit })).unwrap().loaded.placement.context_length,
        1000
    );
    assert_refused(
        load(&[&file], json!({ "memoryLimit": limit, "contextLength": 1001 })),
        OutOfMemory,
        "1001",
    );
}

#[test]
fn a_download_is_validated_from_its_first_bytes() {
    let validate = |start: &[u8]| {
        let mut validator = HeaderValidator::default();
        let padded = [start, &[0; 1 << 20]].concat();
        padded.chunks(5000).try_fold(true, |_, piece| validator.feed(piece))
    };
    assert_eq!(validate(&tiny_file()), Ok(false));
    assert_refused(validate(b"<html>"), NotGguf, "HTML");
    let named = |name: &str| with_edited_header(|header| header.metadata.set("general.architecture", name));
    assert_refused(validate(&named("unheard-of")), UnsupportedModel, "unheard-of");
    assert_eq!(validate(&named("clip")), Ok(false));
}
