//! Continuous batching, speculative decoding, LoRA adapters and saved KV caches. Batching, speculation and
//! caching must never change a reply.

pub mod churn;
mod images;
pub mod kv_store;
pub mod lora;
mod overflow;
mod speculative;

use minnow_engine::{Result, random::Random};
use minnow_runtime::{Devices, GpuFactory, LoadOptions, Loader, Model, Reply, Request};
use serde_json::{Value, json};

use crate::support::cpu;

/// A factory for the GPU back end, or `None` for the CPU alone.
pub type Gpus<'a> = Option<&'a dyn Fn() -> GpuFactory>;

/// Loads a model and its LoRA adapters from `files`. Its clock is frozen, so speculative decoding is never
/// turned off for being slow.
pub fn open(gpus: Gpus, files: &[&[u8]], options: &Value, draft: Option<&[u8]>) -> Result<Model> {
    let options = LoadOptions::from_json(options)?;
    let load_on = |files: &[&[u8]], options: &LoadOptions| {
        let mut devices = Devices::cpu_only(cpu(2));
        devices.gpu = gpus.map_or(devices.gpu, |make| Ok(make()));
        Loader::load_slices(files, options.clone(), devices, |_| ())
    };
    let mut model = Model::new(load_on(files, &options)?, &options, || 0.0);
    assert_eq!(model.loaded.placement.gpu_layers > 0, gpus.is_some());
    if let Some(draft) = draft {
        let draft = load_on(&[draft], &options.for_draft(&model.loaded.placement))?;
        assert_eq!(draft.placement.name() == "webgpu", model.loaded.placement.name() == "webgpu");
        model.use_draft(draft)?;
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

/// Replies are bit-identical on the CPU. A GPU's rounding depends on the batch, so it gets a tolerance.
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
