//! Speculative decoding: it keeps the target model's distribution, and the draft length adapts to the
//! speed-up.

use std::{
    cell::Cell,
    collections::BTreeMap,
    task::{Poll, Waker},
};

use minnow_engine::{
    ErrorCode::InvalidArgument, Result, backend::Backend, batch::Batch, format::TensorType, random::Random,
};
use minnow_native::grammars::LocalCompiler;
use minnow_runtime::{Devices, Event, LoadOptions, LoadedModel, Loader, Model, Reply};
use serde_json::{Value, json};

use super::{ask, assert_same, open, request, tokens};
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

/// The time that some requests take together, and their replies.
fn run_together(options: Value, row_cost: f64, requests: &[Value]) -> (f64, Vec<Reply>) {
    let options = LoadOptions::from_json(&options).unwrap();
    let loaded = timed(&tiny_file(), options.clone(), 10.0, 10.0 * row_cost);
    let mut model = Model::new(loaded, &options, || NOW.get());
    model.compiler = Some(Box::<LocalCompiler>::default());
    let began = NOW.get();
    (0..).zip(requests).for_each(|(id, settings)| model.start(id, request(&[5, 6], settings)).unwrap());
    let mut replies = BTreeMap::new();
    while !model.is_idle() {
        for event in model.step() {
            let Event::Done(id, reply) = event else { continue };
            replies.insert(id, reply.unwrap());
        }
    }
    (NOW.get() - began, replies.into_values().collect())
}

/// The speed-up that the default gives over `draft: false`, whose replies it must equal.
fn speed_up_by_default(row_cost: f64, requests: &[Value]) -> f64 {
    let (plain_ms, expected) = run_together(json!({ "draft": false }), row_cost, requests);
    let (ms, found) = run_together(json!({}), row_cost, requests);
    for (found, expected) in found.iter().zip(&expected) {
        assert_same(found, expected, None, "speculation");
        assert!(found.speculation.is_some() && expected.speculation.is_none());
    }
    plain_ms / ms
}

#[test]
fn several_streams_draft_where_spare_rows_are_cheap() {
    let repeats = |token: u32| json!({ "maxTokens": 300, "seed": 1, "logitBias": { token.to_string(): 99 } });
    let requests = [9, 10, 11].map(repeats);
    let ratios = [0.05, 1.0].map(|row_cost| speed_up_by_default(row_cost, &requests));
    assert!(ratios[0] > 2.0 && ratios[1] > 0.97, "{ratios:?}");
    let noise =
        |seed| json!({ "maxTokens": 300, "seed": seed, "temperature": 50, "topK": 0, "ignoreEos": true });
    let ratio = speed_up_by_default(0.4, &[1, 2, 3].map(noise));
    assert!(ratio > 0.98, "{ratio}");
}

#[test]
fn text_that_a_grammar_forces_is_computed_in_one_batch() {
    let keys = ["given_name", "family_name", "place_of_birth", "occupation"];
    let properties: serde_json::Map<_, _> =
        keys.map(|key| (key.into(), json!({ "enum": [1, 2] }))).into_iter().collect();
    let schema = json!({ "type": "object", "properties": properties, "required": keys });
    // The bias chooses between the two styles of white space.
    for space_bias in [-50, 50] {
        let settings =
            json!({ "schema": schema, "seed": 1, "logprobs": 0, "logitBias": { "35": space_bias } });
        let ratio = speed_up_by_default(0.2, &[settings]);
        assert!(ratio > 2.0, "{space_bias}: {ratio}");
    }
    assert!(
        speed_up_by_default(
            0.2,
            &[json!({ "regex": "[ab]:one-two-three,four-five,and-six-seven", "seed": 1 })]
        ) > 2.0
    );
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let loaded = open(None, &[&tiny_file()], &json!({ "draft": "model" }), Some(file("llama-3.2")));
    assert_refused(loaded, InvalidArgument, "another vocabulary");
}
