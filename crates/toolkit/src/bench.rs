//! Times a model: start-up, the first token after prompts of several lengths, and the tokens after it.

use std::{any::Any, env, hint::black_box, thread};

use minnow_cpu::Isa;
use minnow_engine::{
    Result, Token,
    arch::{self, synthetic},
    backend::{Backend, Batch},
    ensure, error,
    format::TensorType,
    generation::{Sampler, Sampling, Settings},
    try_filled,
};
use minnow_gpu::{Gpu, KernelTime};
use minnow_runtime::{Input, LoadOptions, Model, Request};
use serde_json::{Value, json};

use crate::{
    Progress,
    devices::thread_count,
    files::Output,
    open::ModelFiles,
    system::{self, now_ms},
};

/// Unless the count is given, a length is run until this much time has passed, or this often.
const BUDGET_MS: f64 = 15_000.0;
const MOST_RUNS: usize = 5;

pub struct Benchmark {
    pub prompts: Vec<usize>,
    /// Tokens decoded after the first.
    pub tokens: usize,
    pub repeats: Option<usize>,
    pub lock_memory: bool,
}

/// Writes random weights of a known model's size to a file that goes when it is dropped.
pub fn synthetic_model(shape: &str, kind: TensorType) -> Result<Output> {
    let known = synthetic::SHAPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(shape));
    let names = || synthetic::SHAPES.iter().map(|shape| shape.0).collect::<Vec<_>>().join(", ");
    let (_, dimensions) = known
        .ok_or_else(|| error!(InvalidArgument, "unknown shape \"{shape}\"; the choices are {}", names()))?;
    let mut output = Output::create(&env::temp_dir().join("minnow-shape.gguf"))?;
    synthetic::write(synthetic::header(dimensions, kind)?, 0, |bytes| output.write(bytes))?;
    Ok(output)
}

/// The best of several passes in which each thread reads four runs of memory, far larger than any cache.
fn memory_bandwidth(threads: usize) -> Result<f64> {
    const BYTES: usize = 384 << 20;
    let lines = try_filled([1u64; 8], BYTES / 64)?;
    let read = |share: &[[u64; 8]]| {
        let (run, mut sums) = (share.len() / 4, [0u64; 8]);
        for at in 0..run {
            for line in [0, 1, 2, 3].map(|quarter| &share[quarter * run + at]) {
                sums.iter_mut().zip(line).for_each(|(sum, word)| *sum ^= word);
            }
        }
        black_box(sums);
    };
    let pass = |_| {
        let began = now_ms();
        thread::scope(|scope| {
            lines
                .chunks(lines.len().div_ceil(threads))
                .for_each(|share| drop(scope.spawn(move || read(share))))
        });
        BYTES as f64 * 1000.0 / (now_ms() - began)
    };
    Ok((0..8).map(pass).fold(0.0, f64::max))
}

/// By nearest rank.
fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((share * sorted.len() as f64).ceil() as usize).max(1) - 1]
}

fn spread(samples: &[f64]) -> Value {
    json!({ "p50": percentile(samples, 0.5), "p95": percentile(samples, 0.95) })
}

/// A request that always runs to its end and never meets the cache. The content does not affect speed.
fn request(model: &Model, prompt: usize, tokens: usize) -> Request {
    let vocabulary = model.parts.tokenizer.len();
    let input =
        Input::Tokens((0..prompt).map(|index| ((100 + index * 7919) % vocabulary) as Token).collect());
    let settings = Settings { max_tokens: Some(tokens), ignore_eos: true, ..Settings::default() };
    Request {
        cache_prompt: false,
        adapter: model.parts.adapters.first().cloned(),
        ..Request::new(input, settings)
    }
}

/// The median of a few short replies, in tokens a second.
pub fn decode_speed(model: &mut Model) -> Result<f64> {
    let tokens = (model.parts.placement.context_length / 2).clamp(1, 64);
    let run = |_| Ok(model.generate(0, request(model, 1, tokens), |_| Ok(()))?.decode_tokens_per_second);
    Ok(percentile(&(0..3).map(run).collect::<Result<Vec<_>>>()?, 0.5))
}

/// For a model that is wholly on the GPU: its kernels' times, and its reads as a share of a plain copy's.
fn profile_gpu(model: &mut Model, results: &[Value]) -> Result<Value> {
    const PROMPT_ROWS: usize = 128;
    let (weight_bytes, context) = (model.parts.weight_bytes, model.parts.placement.context_length);
    let (vocabulary, cache) = (model.parts.tokenizer.len(), model.parts.placement.cache);
    let Some(gpu) = (&mut *model.parts.backend as &mut dyn Any).downcast_mut::<Gpu>() else {
        return Ok(Value::Null);
    };
    let copy = gpu.device().copy_bandwidth()?;
    // At the depth of the first prompt.
    let end = results[0]["promptTokens"].as_u64().map_or(context, |tokens| tokens as usize);
    let mut kernels = |rows: usize| -> Result<Value> {
        let mut batch = Batch::alone(&vec![0; rows], end - rows, 1, cache);
        batch.choices.extend(Sampler::new(Sampling::default(), &[]).choice(vocabulary, 0));
        gpu.run(batch)?;
        let describe = |KernelTime { name, dispatches, bytes, seconds }| {
            let rate = (bytes > 0).then_some(bytes as f64 / seconds);
            json!({ "name": name, "dispatches": dispatches, "ms": seconds * 1e3, "bytesPerSecond": rate, "shareOfCopy": rate.map(|rate| rate / copy) })
        };
        Ok(json!({ "rows": rows, "kernels": gpu.profile()?.into_iter().map(describe).collect::<Value>() }))
    };
    let (decode, prefill) = (kernels(1)?, kernels(PROMPT_ROWS.min(end))?);
    let rate = results[0]["decodeTokensPerSecond"].as_f64().unwrap_or(0.0) * weight_bytes as f64;
    Ok(json!({
        "adapter": gpu.device().name(),
        "isSoftware": gpu.device().is_software(),
        "features": gpu.device().features.describe(),
        "copyBytesPerSecond": copy,
        "decodeBytesPerSecond": rate,
        "decodeShareOfCopy": rate / copy,
        "decode": decode,
        "prefill": prefill,
    }))
}

impl Benchmark {
    pub fn run(&self, files: &ModelFiles, options: &LoadOptions, progress: Progress) -> Result<Value> {
        let trained = arch::describe(&files.header()?)?.context_length;
        ensure!(
            self.tokens < trained - 1,
            InvalidArgument,
            "the model's context of {trained} has no room for {} tokens",
            self.tokens
        );
        // A prompt that would not fit is shortened.
        let mut prompts: Vec<_> =
            self.prompts.iter().map(|&prompt| prompt.min(trained - self.tokens - 1)).collect();
        prompts.dedup();
        let context_length = prompts.iter().max().map(|longest| longest + self.tokens + 1);
        let options = LoadOptions { context_length, ..options.clone() };
        let start = || -> Result<(Model, f64)> {
            let began = now_ms();
            let mut model = Model::new(files.load(&options)?, &options, now_ms);
            model.generate(0, request(&model, 1, 1), |_| Ok(()))?;
            Ok((model, now_ms() - began))
        };
        let is_cold = files.paths.iter().all(|path| system::evict_from_page_cache(path));
        let cold_start_ms = Some(start()?.1).filter(|_| is_cold);
        let (mut model, warm_start_ms) = start()?;
        if self.lock_memory {
            system::lock_memory()?;
        }

        let mut results = Vec::new();
        for (index, &prompt) in prompts.iter().enumerate() {
            progress("Timing", index as u64, prompts.len() as u64);
            results.push(self.time(&mut model, prompt)?);
        }
        Ok(json!({
            "version": 1,
            "backend": model.parts.placement.name(),
            "gpuLayers": model.parts.placement.gpu_layers,
            "simd": Isa::best().name(),
            "threads": thread_count(&options),
            "fileBytes": files.bytes(),
            "coldStartMs": cold_start_ms,
            "warmStartMs": warm_start_ms,
            "peakMemoryBytes": system::peak_memory_bytes(),
            "cacheBytes": model.parts.backend.cache_bytes(),
            // After the peak is read, since this takes memory too.
            "bandwidthBytesPerSecond": memory_bandwidth(thread_count(&options))?,
            "gpu": profile_gpu(&mut model, &results)?,
            "results": results,
        }))
    }

    fn time(&self, model: &mut Model, prompt: usize) -> Result<Value> {
        let [mut first, mut gaps, mut prefill, mut decode, mut efficiency] = [const { Vec::new() }; 5];
        let began = now_ms();
        let is_done = |runs: usize| {
            self.repeats.map_or(runs >= MOST_RUNS || now_ms() - began > BUDGET_MS, |repeats| runs >= repeats)
        };
        while first.is_empty() || !is_done(first.len()) {
            let (mut times, mut joules_before) = (Vec::new(), None);
            let reply = model.generate(0, request(model, prompt, self.tokens + 1), |_| {
                if times.is_empty() {
                    joules_before = system::joules();
                }
                times.push(now_ms());
                Ok(())
            })?;
            let joules = system::joules().zip(joules_before).map(|(after, before)| after - before);
            efficiency
                .extend(joules.filter(|&joules| joules > 0.0).map(|joules| self.tokens as f64 / joules));
            gaps.extend(times.windows(2).map(|pair| pair[1] - pair[0]));
            first.push(reply.first_token_ms);
            prefill.push(reply.prefill_tokens_per_second);
            decode.push(reply.decode_tokens_per_second);
        }
        Ok(json!({
            "promptTokens": prompt,
            "runs": first.len(),
            "firstTokenMs": spread(&first),
            "betweenTokensMs": spread(&gaps),
            "prefillTokensPerSecond": percentile(&prefill, 0.5),
            "decodeTokensPerSecond": percentile(&decode, 0.5),
            "tokensPerJoule": (!efficiency.is_empty()).then(|| percentile(&efficiency, 0.5)),
        }))
    }
}
