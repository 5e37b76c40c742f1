//! Batching, guesses, adapters and saved caches: none of them may change a reply.

pub mod adapters;
pub mod churn;
mod overflow;
pub mod saved;
mod speculation;

use minnow_engine::{Result, generation::Random};
use minnow_runtime::{Devices, LoadOptions, Loader, MakeGpu, Model, Reply, Request};
use serde_json::{Value, json};

use crate::support::{cpu, load_parts};

/// With the CPU alone, or with a GPU too.
pub type Gpus<'a> = Option<&'a dyn Fn() -> MakeGpu>;

/// `files` are the model's and its adapters'. Its clock stands still, so it never finds that guessing is slow.
pub fn open(gpus: Gpus, files: &[&[u8]], options: &Value, draft: Option<&[u8]>) -> Result<Model> {
    let (options, mut devices) = (LoadOptions::from_json(options)?, Devices::cpu_only(cpu(2)));
    devices.gpu = gpus.map_or(devices.gpu, |make| Ok(make()));
    let mut model =
        Model::new(Loader::load_slices(files, options.clone(), devices, |_| ())?, &options, || 0.0);
    assert_eq!(model.parts.placement.gpu_layers > 0, gpus.is_some());
    if let Some(draft) = draft {
        model.use_draft(load_parts(&[draft], &options.for_draft(model.parts.placement.context_length))?)?;
    }
    Ok(model)
}

pub fn tokens(count: usize, random: &mut Random) -> Vec<u32> {
    (0..count).map(|_| 4 + random.below(60) as u32).collect()
}

pub fn request(prompt: &[u32], options: &Value) -> Request {
    Request::from_json(&json!({ "tokens": prompt }), options, 0).unwrap()
}

pub fn ask(model: &mut Model, prompt: &[u32], options: &Value) -> Reply {
    model.generate(0, request(prompt, options), |_| Ok(())).unwrap()
}

/// To the bit on the CPU. A GPU's rounding depends on the batch.
#[track_caller]
pub fn assert_same(found: &Reply, expected: &Reply, gpus: Gpus, what: &str) {
    assert_eq!(found.tokens, expected.tokens, "{what}");
    for (found, expected) in found.logprobs.iter().flatten().zip(expected.logprobs.iter().flatten()) {
        let tolerance = if gpus.is_some() { 0.02 } else { 0.0 };
        assert!(
            (found.logprob - expected.logprob).abs() <= tolerance,
            "{what}: {found:?} is not {expected:?}"
        );
    }
}
