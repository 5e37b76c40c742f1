//! Runs the fuzz targets on deterministic mutations of valid inputs, so that ordinary test runs cover them
//! without libFuzzer.

use minnow_engine::{
    ErrorCode::*,
    format::TensorType,
    gguf::{Array, Header, TensorInfo},
    random::Random,
};
use minnow_toolkit::convert::safetensors;
use serde_json::{Value, json};

use crate::{
    ggml,
    support::{assemble, assert_refused, recorded, sha256},
};

fn mutate(bytes: &mut Vec<u8>, donor: &[u8], random: &mut Random) {
    let at = random.below(bytes.len());
    let length = 1 + random.below(8);
    let place = at..bytes.len().min(at + length);
    let from = random.below(donor.len());
    let excerpt = donor[from..].iter().copied().take(length);
    match random.below(5) {
        0 => drop(bytes.drain(place)),
        1 => drop(bytes.splice(at..at, excerpt)),
        2 => drop(bytes.splice(place, excerpt)),
        3 => bytes[place].fill([0, 0x7f, 0xff, b'9'][random.below(4)]),
        _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << random.below(8)),
    }
}

/// With `MINNOW_FUZZ_SEEDS`, it also writes the seeds to that folder, as a corpus for libFuzzer.
fn fuzz(name: &str, target: fn(&[u8]) -> bool, seeds: &[Vec<u8>], iterations: usize) {
    if let Some(folder) =
        std::env::var_os("MINNOW_FUZZ_SEEDS").map(|folder| std::path::Path::new(&folder).join(name))
    {
        std::fs::create_dir_all(&folder).unwrap();
        seeds.iter().for_each(|seed| std::fs::write(folder.join(sha256(seed)), seed).unwrap());
    }
    let mut random = Random::new(1);
    let mut accepted = 0;
    for iteration in 0..iterations {
        let mut bytes = seeds[iteration % seeds.len()].clone();
        for _ in 0..=random.below(3) {
            mutate(&mut bytes, &seeds[random.below(seeds.len())], &mut random);
        }
        let outcome = std::panic::catch_unwind(|| target(&bytes));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("on b\"{}\"", bytes.escape_ascii())));
    }
    // Otherwise the mutations are too heavy to get past the first check, or too light to trigger any.
    assert!((iterations / 100..iterations).contains(&accepted), "{accepted} of {iterations} were accepted");
}

#[test]
fn mutated_gguf_files() {
    let tensor = |name: &str, shape: &[u64], kind| TensorInfo::new(name.into(), shape.into(), kind).unwrap();
    let tensors = vec![tensor("a", &[32, 1], TensorType::Q4_0), tensor("b", &[2], TensorType::F32)];
    let mut header = Header { tensors, ..Header::default() };
    header.metadata.set("tokenizer.ggml.model", "llama");
    header.metadata.set("tokenizer.ggml.tokens", Array::of_strings(["<s>", "e", "x", "ex"]));
    header.metadata.set("tokenizer.ggml.token_type", Array::of_i32([3, 1, 1, 1]));
    header.metadata.set("tokenizer.ggml.scores", Array::of_f32([0.0; 4]));
    header.metadata.set("tokenizer.ggml.bos_token_id", 0);
    header.metadata.set("tokenizer.ggml.add_bos_token", true);
    fuzz("gguf", minnow_fuzz::gguf, &[assemble(header, |_| vec![1; 8])], 20_000);
}

#[test]
fn mutated_whisper_cpp_files() {
    fuzz("gguf", minnow_fuzz::gguf, &[ggml::small_file(1, (1, TensorType::F16))], 1500);
}

fn safetensors_file(header: &Value, data_bytes: usize) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

fn entry(kind: &str, shape: &[u64], start: usize, end: usize) -> Value {
    json!({ "dtype": kind, "shape": shape, "data_offsets": [start, end] })
}

#[test]
fn mutated_safetensors_files() {
    let header = json!({ "a": entry("F16", &[2, 3], 0, 12), "b": entry("F32", &[], 12, 16), "position_ids": entry("I64", &[1], 16, 24) });
    let file = safetensors_file(&header, 24);
    assert_eq!(safetensors::read(&file).unwrap().len(), 2);
    fuzz("safetensors", minnow_fuzz::safetensors, &[file], 20_000);
}

#[test]
fn safetensors_files_past_the_limits_are_refused() {
    let check = |header, bytes, code, cause| {
        assert_refused(safetensors::read(&safetensors_file(&header, bytes)), code, cause)
    };
    let many = (0..65_537).map(|index| (index.to_string(), entry("F16", &[1], 2 * index, 2 * index + 2)));
    check(many.collect(), 2 * 65_537, UnsupportedModel, "65537 tensors");
    check(json!({ "a": entry("F32", &[0, 4], 0, 0) }), 0, CorruptModel, "empty");
    check(json!({ "a": entry("F32", &[1 << 62, 4], 0, 0) }), 0, CorruptModel, "damaged");
    check(json!({ "a": entry("I8", &[4], 0, 4) }), 4, UnsupportedModel, "quantised");
    assert_refused(safetensors::read(&(17u64 << 20).to_le_bytes()), CorruptModel, "limit is 16 MiB");
}

#[test]
fn mutated_vocabularies_and_texts() {
    let text = "<s> ab's Abé\u{301}\n\n 123 小한 <u> ab▁a";
    let ordinary = ["a", "b", "ab", "▁", "▁a", "▁ab", "Ġ", "Ġa", "\n", "\n\n"].map(|token| (1, token));
    let special = [(2, "[UNK]"), (0xc3, "<s>"), (0x84, "<u>"), (5, "1"), (6, "<0xC3>")];
    let tokens = special
        .iter()
        .chain(&ordinary)
        .flat_map(|(flags, token)| [&[0xff, *flags], token.as_bytes()].concat());
    let rest: Vec<u8> = text.bytes().chain(tokens).collect();
    let seeds: Vec<_> = (0..72).map(|choice| [&[choice], &rest[..]].concat()).collect();
    fuzz("tokenizer", minnow_fuzz::tokenizer, &seeds, 10_000);
}

#[test]
fn mutated_templates() {
    let recorded = recorded("templates.json");
    let seeds: Vec<_> = recorded["snippets"]
        .as_object()
        .unwrap()
        .keys()
        .map(|source| source.replace('␤', "\n").into_bytes())
        .collect();
    fuzz("template", minnow_fuzz::template, &seeds, 20_000);
}
