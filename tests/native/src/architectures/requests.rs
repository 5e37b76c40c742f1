//! End-to-end requests on models with sliding windows or recurrent state, and on embedding models.

use std::collections::BTreeMap;

use minnow_engine::{
    ErrorCode::*,
    Result,
    format::TensorType,
    gguf::{self, Header, TensorInfo, read_header},
    random::Random,
};
use minnow_runtime::{EmbedOptions, Model, PoolingRequest, Request};
use serde_json::{Value, json};

use super::{all, file, quantised};
use crate::{
    requests::drain,
    support::{assemble, assert_refused, generate, load, tensor_bytes},
};

pub const WINDOWED_OR_RECURRENT: [&str; 11] = [
    "mistral",
    "gemma3",
    "gemma4",
    "lfm2",
    "qwen35",
    "lfm2moe",
    "mamba2",
    "granitehybrid-moe",
    "falcon-h1",
    "jamba",
    "rwkv7",
];

fn tokens(count: usize, seed: u64) -> Vec<usize> {
    let mut random = Random::new(seed);
    (0..count).map(|_| random.below(64)).collect()
}

fn options(cache_prompt: bool) -> Value {
    json!({ "maxTokens": 20, "temperature": 0, "ignoreEos": true, "logprobs": 1, "cachePrompt": cache_prompt })
}

#[test]
fn the_next_turn_hits_the_prefix_cache_and_is_bit_identical() {
    for name in WINDOWED_OR_RECURRENT {
        let [mut warm, mut cold] = [(); 2].map(|()| load(&[file(name)], Value::Null).unwrap());
        let mut prompt = tokens(300, 1);
        for turn in 0..4 {
            let reply = generate(&mut warm, json!({ "tokens": prompt }), options(true)).unwrap();
            assert_eq!(
                reply.logprobs,
                generate(&mut cold, json!({ "tokens": prompt }), options(false)).unwrap().logprobs
            );
            assert!(
                turn == 0 || prompt.len() - reply.cached_tokens <= 64,
                "{name} reused {}",
                reply.cached_tokens
            );
            // Imitates a chat template that drops the start of the last reply's reasoning.
            prompt.truncate(prompt.len() - 4);
            prompt.extend(tokens(40, turn));
        }
    }
}

#[test]
fn requests_with_shared_prefixes_and_preemption_equal_their_solo_runs() {
    for name in WINDOWED_OR_RECURRENT {
        let request = |index: usize, caches| {
            let prompt = [tokens(50, 1), tokens(1 + 17 * (index % 4), index as u64)].concat();
            Request::from_json(&json!({ "tokens": prompt }), &options(caches), 0).unwrap()
        };
        let mut model = load(&[file(name)], json!({ "contextLength": 208, "threads": 2 })).unwrap();
        (0..9).for_each(|index| model.start(index as u32, request(index, true)).unwrap());
        let replies: Vec<_> = drain(&mut model, 9).into_iter().map(Option::unwrap).collect();
        assert!(replies.iter().any(|reply| reply.cached_tokens > 0), "{name}");
        for (index, together) in replies.into_iter().enumerate() {
            assert_eq!(
                together.logprobs,
                model.generate(0, request(index, false), |_| Ok(())).unwrap().logprobs,
                "{name}"
            );
        }
    }
}

#[test]
fn a_sliding_windows_kv_cache_stops_growing() {
    let mut model = load(&[file("mistral")], json!({ "maxConcurrent": 1 })).unwrap();
    let mut bytes_after = |length| {
        generate(&mut model, json!({ "tokens": tokens(length, length as u64) }), options(true)).unwrap();
        model.loaded.backend.cache_bytes()
    };
    // 384 positions × 2 layers × 2 KV heads × 16 dimensions × 4 bytes (an f16 key and value).
    assert_eq!([500, 2000].map(&mut bytes_after), [384 * 2 * 2 * 16 * 4; 2]);
}

#[test]
fn every_architecture_runs_when_quantised() {
    for tiny in all().iter().filter(|tiny| tiny.generates()) {
        let top = |file: &[u8]| {
            let asked = json!({ "maxTokens": 1, "logprobs": 64, "ignoreEos": true });
            let reply =
                generate(&mut load(&[file], Value::Null).unwrap(), json!({ "tokens": tokens(9, 3) }), asked);
            BTreeMap::from_iter(reply.unwrap().logprobs.unwrap().remove(0).top)
        };
        let exact = top(&tiny.file);
        let quantised = top(&quantised(tiny.name, TensorType::Q8_0));
        // RWKV has more tokens than a reply lists, so each term is one that cannot be negative.
        let term = |(token, p): (_, &f32)| quantised.get(token).map(|q| p.exp() * (p - q - 1.0) + q.exp());
        let divergence: f32 = exact.iter().filter_map(term).sum();
        assert!(exact != quantised && divergence < 0.01, "{}: {divergence}", tiny.name);
    }
}

fn with_edited_header(name: &str, change: impl FnOnce(&mut Header)) -> Vec<u8> {
    let original = read_header(file(name)).unwrap();
    let mut header = original.clone();
    change(&mut header);
    let is_new = |name: &str| original.tensors.iter().all(|tensor| tensor.name != name);
    assemble(header, |tensor| {
        if is_new(tensor) { vec![0xff; 32] } else { tensor_bytes(file(name), &original, tensor).to_vec() }
    })
}

#[test]
fn tensors_that_published_files_have_and_do_not_use_are_skipped() {
    let extra = |name: &str| TensorInfo::new(name.into(), vec![8], TensorType::F32).unwrap();
    let with_mtp_layer = with_edited_header("qwen35", |header| {
        header.metadata.set("qwen35.block_count", 5);
        header.metadata.set("qwen35.nextn_predict_layers", 1);
        header.tensors.push(extra("blk.4.nextn.enorm.weight"));
    });
    let with_shared_kv_norm =
        with_edited_header("gemma4", |header| header.tensors.push(extra("blk.4.attn_k_norm.weight")));
    for (name, with_extra) in [("qwen35", with_mtp_layer), ("gemma4", with_shared_kv_norm)] {
        let ask = |file: &[u8]| {
            generate(&mut load(&[file], Value::Null).unwrap(), json!({ "tokens": [1, 2] }), options(false))
        };
        assert_eq!(ask(&with_extra).unwrap().logprobs, ask(file(name)).unwrap().logprobs);
    }
}

#[test]
fn a_key_that_would_change_the_result_is_refused_by_name() {
    let with = |name: &str, key: &str, value: &gguf::Value| {
        let key = format!(
            "{}.{key}",
            read_header(file(name)).unwrap().metadata.string("general.architecture").unwrap().unwrap()
        );
        load(&[&with_edited_header(name, |header| header.metadata.set(&key, value.clone()))], Value::Null)
    };
    let refused: [(_, _, gguf::Value); 10] = [
        ("lfm2", "attention.causal", false.into()),
        ("qwen2", "attention.causal", false.into()),
        ("bert", "attention.causal", true.into()),
        ("bert", "pooling_type", 0.into()),
        ("gemma3", "rope.global.freq_base", 1e6f32.into()),
        ("qwen2", "attention.sliding_window", 8.into()),
        ("mistral", "attention.sliding_window_pattern", 2.into()),
        ("llama-3.2", "attention.clamp_kqv", 8f32.into()),
        ("llama-3.2", "embedding_scale", 12f32.into()),
        ("qwen3", "attn_logit_softcapping", 50f32.into()),
    ];
    for (name, key, value) in &refused {
        assert_refused(with(name, key, value), UnsupportedModel, key);
    }
    // Published files have these, and they change nothing.
    let harmless: [(_, _, gguf::Value); 8] = [
        ("qwen2", "attention.causal", true.into()),
        ("qwen2", "attention.sliding_window", 131_072.into()),
        ("llama-3.2", "tensor_data_layout", "Meta AI original pth".into()),
        ("llama-3.2", "attention.max_alibi_bias", 0f32.into()),
        ("llama-3.2", "rope.scaling.finetuned", true.into()),
        ("granite", "ssm.conv_kernel", 4.into()),
        ("granite", "expert_shared_feed_forward_length", 8192.into()),
        ("gemma3", "vision.attention.head_count", 16.into()),
    ];
    for (name, key, value) in &harmless {
        assert!(with(name, key, value).is_ok(), "{name}: {key}");
    }
}

#[test]
fn corrupt_hyperparameters_never_panic() {
    let mut refused = 0;
    for tiny in all() {
        let header = read_header(&tiny.file).unwrap();
        let model_keys = header
            .metadata
            .0
            .keys()
            .filter(|key| !key.starts_with("tokenizer") && !key.starts_with("general"));
        for (key, value) in model_keys.flat_map(|key| [0, 1, 3, 1 << 22, u32::MAX].map(|value| (key, value)))
        {
            let damaged = with_edited_header(tiny.name, |header| header.metadata.set(key, value));
            let outcome = load(&[&damaged], Value::Null).and_then(|mut model| match model.loaded.pooling {
                Some(_) => embed(&mut model, &["ab"], false).map(drop),
                None => {
                    generate(&mut model, json!({ "tokens": [1, 2] }), json!({ "maxTokens": 2 })).map(drop)
                }
            });
            assert!(
                outcome.as_ref().err().is_none_or(|error| error.code != Internal),
                "{key} = {value}: {outcome:?}"
            );
            refused += usize::from(outcome.is_err());
        }
    }
    assert!(refused > 500, "{refused}");
}

pub fn embed(model: &mut Model, texts: &[&str], truncate: bool) -> Result<Vec<Vec<f32>>> {
    let texts = Vec::from_iter(texts.iter().map(|&text| text.into()));
    let options = EmbedOptions { truncate, dimensions: None };
    model.pool(0, PoolingRequest::embed(&model.loaded, &texts, options, &|error, _| error)?)
}

#[test]
fn embeddings_are_unit_vectors_and_batch_invariant() {
    let long = "aab".repeat(100);
    let texts = ["a", &long, "ba", &long[..200], "bb", "aabb"];
    let pooled = |name: &'static str, pooling: u32| {
        with_edited_header(name, |header| header.metadata.set(&format!("{name}.pooling_type"), pooling))
    };
    for file in [pooled("bert", 1), pooled("bert", 2), pooled("qwen3", 1), pooled("qwen3", 3)] {
        let mut model = load(&[&file], Value::Null).unwrap();
        let together = embed(&mut model, &texts, false).unwrap();
        for (index, (text, vector)) in texts.iter().zip(&together).enumerate() {
            assert_eq!(&embed(&mut model, &[text], false).unwrap()[0], vector);
            assert!(
                (vector.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-5
                    && !together[..index].contains(vector)
            );
        }
        assert_refused(
            generate(&mut model, json!({ "tokens": [1] }), Value::Null),
            UnsupportedModel,
            "use embed",
        );
    }
    assert_refused(load(&[&pooled("bert", 4)], Value::Null), CorruptModel, "no classifier");
}

#[test]
fn a_cross_encoder_without_its_pooler_is_refused() {
    // As llama.cpp's converter writes BERT's.
    let file = with_edited_header("bert-reranker", |header| {
        header.tensors.retain(|tensor| !["cls.weight", "cls.bias"].contains(&&tensor.name[..]))
    });
    assert_refused(load(&[&file], Value::Null), UnsupportedModel, "pooler");
}

#[test]
fn a_text_that_cannot_be_embedded_is_refused() {
    let mut model = load(&[file("bert")], json!({ "contextLength": 20 })).unwrap();
    let [fitting, long] = [20, 21].map(|count| "a".repeat(count));
    assert_refused(embed(&mut model, &[&long], false), ContextOverflow, "21 tokens");
    assert_eq!(embed(&mut model, &[&long], true).unwrap(), embed(&mut model, &[&fitting], false).unwrap());
    assert_refused(embed(&mut model, &[""], false), InvalidArgument, "empty");
    assert_refused(
        embed(&mut load(&[file("qwen3")], Value::Null).unwrap(), &["a"], false),
        UnsupportedModel,
        "embedding model",
    );
}
