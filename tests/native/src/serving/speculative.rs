//! Speculative decoding: it keeps the target model's distribution, and the draft length adapts to the
//! speed-up.

use std::{
    cell::Cell,
    task::{Poll, Waker},
};

use minnow_engine::{
    ErrorCode::InvalidArgument, Result, backend::Backend, batch::Batch, format::TensorType, random::Random,
};
use minnow_runtime::{Devices, LoadOptions, LoadedModel, Loader, Model};
use serde_json::{Value, json};

use super::{ask, open, tokens};
use crate::{
    architectures::{converted, file},
    support::{assert_refused, cpu, tiny_file},
};

#[test]
fn sampling_with_a_draft_keeps_the_models_distribution() {
    const DRAWS: usize = 3000;
    let target = file("llama-3.2");
    let prompt = [9, 40, 21];
    let draft = converted("llama-3.2", TensorType::Q4_0, |_, _| ()).unwrap();
    let mut model = open(None, &[target], &json!({ "draft": "model" }), Some(&draft)).unwrap();
    let mut counts = std::collections::BTreeMap::new();
    let mut accepted = 0;
    let mut drafted = 0;
    for seed in 0..DRAWS {
        let options = json!({ "maxTokens": 4, "temperature": 1, "topK": 3, "topP": 1, "seed": seed, "ignoreEos": true });
        let reply = ask(&mut model, &prompt, &options);
        accepted += reply.speculation.unwrap().accepted;
        drafted += reply.speculation.unwrap().drafted;
        *counts.entry(reply.tokens).or_insert(0.0) += 1.0;
    }
    assert!(accepted > DRAWS / 2 && drafted - accepted > DRAWS / 4, "{accepted} of {drafted}");

    // Every reply's exact probability, from the logits of the target model alone.
    let mut plain = open(None, &[target], &Value::Null, None).unwrap();
    let mut replies = vec![(Vec::new(), 1.0)];
    for _ in 0..4 {
        let mut extend = |(start, probability): (Vec<u32>, f64)| {
            let options = json!({ "maxTokens": 1, "logprobs": 4, "ignoreEos": true });
            let mut top =
                ask(&mut plain, &[&prompt, &start[..]].concat(), &options).logprobs.unwrap().remove(0).top;
            top.retain(|(token, _)| !plain.loaded.tokenizer.end_tokens().contains(token));
            let total: f64 = top[..3].iter().map(|(_, logprob)| f64::from(logprob.exp())).sum();
            [0, 1, 2].map(|at| {
                ([&start[..], &[top[at].0]].concat(), probability * f64::from(top[at].1.exp()) / total)
            })
        };
        replies = replies.into_iter().flat_map(&mut extend).collect();
    }
    let deviation = |(reply, probability): &(Vec<u32>, f64)| {
        (counts.remove(reply).unwrap_or(0.0) - probability * DRAWS as f64).powi(2)
            / (probability * DRAWS as f64)
    };
    let chi_squared: f64 = replies.iter().map(deviation).sum();
    // With 80 degrees of freedom, one sample in a thousand is over this.
    assert!(chi_squared < 124.8 && counts.is_empty(), "{chi_squared}");
}

thread_local!(static NOW: Cell<f64> = const { Cell::new(0.0) });

/// Each batch takes `step` on the clock, and each row after its first takes `row` more.
struct Timed {
    inner: Box<dyn Backend>,
    step: f64,
    row: f64,
}

impl Backend for Timed {
    fn load(&mut self, weight: usize, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.inner.load(weight, first_row, bytes)
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        NOW.set(NOW.get() + self.step + self.row * (batch.rows.len() - 1) as f64);
        self.inner.submit(batch)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.inner.poll(waker)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.inner.logits(output)
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}

fn timed(file: &[u8], options: LoadOptions, step: f64, row: f64) -> LoadedModel {
    let make =
        Box::new(move |plan| Ok(Box::new(Timed { inner: cpu(1)(plan)?, step, row }) as Box<dyn Backend>));
    Loader::load_slices(&[file], options, Devices::cpu_only(make), |_| ()).unwrap()
}

/// The speed-up over plain decoding. `draft` is a draft model and its cost, or `None` for prompt lookup.
/// Costs are fractions of one plain decode step.
fn speed_up(draft: Option<(&str, f64)>, row_cost: f64, mut settings: Value) -> f64 {
    let options = LoadOptions::from_json(&json!({ "draft": draft.map_or("lookup", |_| "model") })).unwrap();
    let mut model =
        Model::new(timed(file("llama-3.2"), options.clone(), 10.0, 10.0 * row_cost), &options, || NOW.get());
    if let Some((name, cost)) = draft {
        model
            .use_draft(timed(
                file(name),
                options.for_draft(&model.loaded.placement),
                10.0 * cost,
                10.0 * cost * row_cost.min(0.2),
            ))
            .unwrap();
    }
    settings["maxTokens"] = 1000.into();
    settings["ignoreEos"] = true.into();
    ask(&mut model, &tokens(20, &mut Random::new(2)), &settings).decode_tokens_per_second / 100.0
}

#[test]
fn speculation_drafts_more_where_it_is_faster_and_stops_where_it_is_not() {
    let profitable = [
        speed_up(Some(("llama-3.2", 0.1)), 0.1, json!({})),
        speed_up(None, 0.2, json!({ "logitBias": { "9": 99 } })),
    ];
    assert!(profitable.iter().all(|&ratio| ratio > 2.0), "{profitable:?}");
    let useless = [
        // In turn: drafts are rejected; the draft model is too slow; verifying is no cheaper than decoding;
        // and prompt lookup finds nothing.
        speed_up(Some(("qwen2", 0.1)), 0.2, json!({})),
        speed_up(Some(("llama-3.2", 1.0)), 0.2, json!({})),
        speed_up(Some(("llama-3.2", 0.1)), 1.0, json!({})),
        speed_up(None, 0.2, json!({ "temperature": 50, "topK": 0 })),
    ];
    assert!(useless.iter().all(|&ratio| ratio > 0.95), "{useless:?}");
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let loaded = open(None, &[&tiny_file()], &json!({ "draft": "model" }), Some(file("llama-3.2")));
    assert_refused(loaded, InvalidArgument, "another vocabulary");
}
