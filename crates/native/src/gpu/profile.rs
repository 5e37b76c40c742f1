//! The GPU section of the benchmark: each kernel's time in one decode step and one prefill step, and the rate at
//! which it reads weights as a fraction of the bandwidth of a plain buffer copy.

use minnow_engine::{
    Result,
    backend::Backend,
    batch::Batch,
    generation::{Sampler, SamplerConfig},
};
use minnow_gpu::{Gpu, KernelTime};
use minnow_runtime::Model;
use serde_json::{Value, json};

use super::wait;
use crate::system::now_ms;

/// `results` are the benchmark's, one for each prompt length. Returns null unless the whole model is on the GPU.
pub fn profile(model: &mut Model, results: &[Value]) -> Result<Value> {
    const PREFILL_ROWS: usize = 128;
    let weight_bytes = model.loaded.weight_bytes;
    let context = model.loaded.placement.context_length;
    let vocab_size = model.loaded.tokenizer.len();
    let cache = model.loaded.placement.cache;
    let Some(gpu) = model.loaded.backend_as::<Gpu>() else {
        return Ok(Value::Null);
    };
    let copy_bandwidth = wait(gpu.device().copy_bandwidth(now_ms))?;
    // Each step is timed with a KV cache as long as the first prompt.
    let end = results[0]["promptTokens"].as_u64().map_or(context, |tokens| tokens as usize);
    let mut profile_step = |rows: usize| -> Result<Value> {
        let mut batch = Batch::single_sequence(&vec![0; rows], end - rows, 1, cache);
        batch.sampling_params.extend(Sampler::new(SamplerConfig::default(), &[]).sampling_params(
            vocab_size,
            0,
            &[],
        ));
        gpu.run(batch)?;
        let describe = |KernelTime { name, dispatches, bytes, seconds }| {
            let rate = (bytes > 0).then_some(bytes as f64 / seconds);
            json!({ "name": name, "dispatches": dispatches, "ms": seconds * 1e3, "bytesPerSecond": rate, "shareOfCopy": rate.map(|rate| rate / copy_bandwidth) })
        };
        Ok(
            json!({ "rows": rows, "kernels": wait(gpu.profile(now_ms))?.into_iter().map(describe).collect::<Value>() }),
        )
    };
    let decode = profile_step(1)?;
    let prefill = profile_step(PREFILL_ROWS.min(end))?;
    let rate = results[0]["decodeTokensPerSecond"].as_f64().unwrap_or(0.0) * weight_bytes as f64;
    Ok(json!({
        "adapter": gpu.device().name(),
        "isSoftware": gpu.device().is_software(),
        "features": gpu.device().features.describe(),
        "copyBytesPerSecond": copy_bandwidth,
        "decodeBytesPerSecond": rate,
        "decodeShareOfCopy": rate / copy_bandwidth,
        "decode": decode,
        "prefill": prefill,
    }))
}
