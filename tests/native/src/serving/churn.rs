//! A stress test of continuous batching: requests arrive and are cancelled at random. Each one that finishes
//! must equal the same request run alone, with no speculative decoding and no prefix cache.

use std::collections::BTreeMap;

use minnow_engine::{format::TensorType, random::Random};
use minnow_runtime::Event;
use serde_json::{Value, json};

use super::{Gpus, ask, assert_same, lora::adapter, open, request, tokens};
use crate::architectures::{file, quantised};

/// Returns the counts of accepted draft tokens, rejected draft tokens, and tokens that hit the prefix cache.
pub fn churn(gpus: Gpus, name: &str, options: &Value, requests: u32, seed: u64) -> [usize; 3] {
    let lora = adapter(name);
    let files: Vec<_> = [file(name)].into_iter().chain(lora.as_deref()).collect();
    let mut plain =
        json!({ "draft": false, "kvCache": options["kvCache"], "adapters": lora.is_some().then_some(["a"]) });
    let mut cold = open(None, &files, &plain, None).unwrap();
    plain.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    // As a draft model, a Q4_0 copy is accepted often, but not always.
    let draft = (options["draft"] == "model").then(|| quantised(name, TensorType::Q4_0));
    let mut model = open(gpus, &files, &plain, draft.as_deref()).unwrap();

    let mut random = Random::new(seed);
    let mut live = BTreeMap::new();
    let mut next = 0;
    let mut counts = [0; 3];
    let shared_prefix = tokens(70, &mut random);
    while next < requests || !model.is_idle() {
        // Bursts of requests, and calm spells in which one runs alone.
        if next < requests && (model.is_idle() || random.below(if next % 8 < 4 { 2 } else { 40 }) == 0) {
            let suffix = tokens(1 + random.below(9), &mut random).repeat(1 + random.below(4));
            let prompt = [&shared_prefix[..random.below(70)], &suffix].concat();
            let settings = json!({
                "maxTokens": 1 + random.below(45),
                "temperature": ([0.0, 0.0, 0.4][random.below(3)]),
                "topK": 2,
                "seed": next,
                "repeatPenalty": ([1.0, 1.0, 0.7][random.below(3)]),
                // With two tokens to choose from, a text often repeats itself.
                "logitBias": (random.below(2) == 0).then(|| json!({ "9": 20, "10": 19 })),
                "logprobs": (gpus.is_none() || random.below(3) == 0).then_some(0),
                "adapter": (lora.is_some() && random.below(2) == 0).then_some("a"),
                "cachePrompt": random.below(5) > 0,
            });
            model.start(next, request(&prompt, &settings)).unwrap();
            live.insert(next, (prompt, settings));
            next += 1;
        }
        if let Some(&id) = live.keys().nth(random.below(70)) {
            model.cancel(id);
            live.remove(&id);
        }
        for event in model.step() {
            let Event::Done(id, reply) = event else { continue };
            let reply = reply.unwrap();
            let (prompt, mut settings) = live.remove(&id).unwrap();
            settings["cachePrompt"] = false.into();
            assert_same(
                &reply,
                &ask(&mut cold, &prompt, &settings),
                gpus,
                &format!("{name}, {options}, {settings}"),
            );
            let drafts = reply.speculation.unwrap_or_default();
            counts = [
                counts[0] + drafts.accepted,
                counts[1] + drafts.drafted - drafts.accepted,
                counts[2] + reply.cached_tokens,
            ];
        }
    }
    assert!(live.is_empty());
    assert_eq!(model.stats()["cachePages"]["used"], 0, "{name} leaks pages with {options}");
    counts
}

#[test]
fn a_reply_is_bit_identical_whatever_else_runs() {
    // In the short context, pages run out.
    let settings = [
        json!({ "contextLength": 176 }),
        json!({ "draft": "lookup", "kvCache": "q8_0" }),
        json!({ "draft": "lookup", "contextLength": 176, "kvCache": "q4_0" }),
        json!({ "draft": "model", "contextLength": 176 }),
        json!({ "draft": "model", "maxConcurrent": 1 }),
    ];
    for name in [
        "llama-3.2",
        "mistral",
        "gemma4",
        "lfm2",
        "qwen35",
        "qwen3moe",
        "lfm2moe",
        "mamba2",
        "granitehybrid-moe",
        "falcon-h1",
        "jamba-dense",
        "rwkv7",
    ] {
        for (seed, options) in (0..).zip(&settings) {
            let [accepted, rejected, cached] = churn(None, name, options, 48, seed);
            let has_speculated = accepted > 0 && rejected > 0;
            assert!(
                cached > 0 && has_speculated != options["draft"].is_null(),
                "{name}, {options}: {accepted}, {rejected}, {cached}"
            );
        }
    }
}

#[test]
fn a_long_prompt_does_not_stall_a_running_stream() {
    let mut model = open(None, &[file("llama-3.2")], &Value::Null, None).unwrap();
    let mut random = Random::new(1);
    model.start(0, request(&[5], &json!({ "maxTokens": 99, "ignoreEos": true }))).unwrap();
    model.step();
    model.start(1, request(&tokens(1500, &mut random), &json!({ "maxTokens": 1 }))).unwrap();
    let events = std::iter::repeat_with(|| model.step()).flatten();
    let meanwhile = events.take_while(|event| matches!(event, Event::Token(0, _))).count();
    assert!(meanwhile >= 1500 / 32, "{meanwhile}");
}

#[test]
fn an_abort_loses_at_most_32_tokens_of_prefill() {
    let mut model = open(None, &[file("llama-3.2")], &Value::Null, None).unwrap();
    let prompt = tokens(420, &mut Random::new(1));
    // A step of this small model is one whole chunk.
    for _ in 0..5 {
        model.start(0, request(&prompt, &json!({}))).unwrap();
        assert!(model.step().is_empty());
        model.cancel(0);
    }
    assert_eq!(ask(&mut model, &prompt, &json!({ "maxTokens": 1 })).cached_tokens, 5 * 32);
}
