//! The benchmark behind `minnow bench`: cold and warm start-up, and for each prompt length the time to first token,
//! the inter-token latency, and prefill and decode throughput.

use std::{env, hint::black_box, thread};

use minnow_cpu::Isa;
use minnow_engine::{
    Result, Token,
    arch::{self, synthetic},
    ensure, error,
    format::TensorType,
    generation::GenerationConfig,
    gguf::Header,
    try_filled,
};
use minnow_runtime::{Input, LoadOptions, Model, Request};
use serde_json::{Value, json};

use crate::{
    Progress,
    devices::thread_count,
    files::AtomicFile,
    gpu,
    inspect::refuse_speech_model,
    open::ModelFiles,
    system::{self, now_ms},
};

/// Unless `repeats` is given, each prompt length is run for this long or `MAX_RUNS` times, whichever comes first.
const BUDGET_MS: f64 = 15_000.0;
const MAX_RUNS: usize = 5;

pub struct Benchmark {
    /// Prompt lengths, in tokens.
    pub prompts: Vec<usize>,
    /// Tokens decoded after the first.
    pub tokens: usize,
    pub repeats: Option<usize>,
    pub lock_memory: bool,
}

/// Writes a GGUF with random weights and a known model's dimensions. Dropping the result deletes the file.
pub fn synthetic_model(shape: &str, kind: TensorType, progress: Progress) -> Result<AtomicFile> {
    let header = synthetic_header(shape, kind)?;
    let total = header.tensors.iter().map(|tensor| tensor.bytes).sum();
    let mut written = 0;
    let mut output = AtomicFile::create(&env::temp_dir().join("minnow-shape.gguf"))?;
    synthetic::write(header, 0, |bytes| {
        written += bytes.len() as u64;
        progress("Writing random weights", written.min(total), total);
        output.write(bytes)
    })?;
    Ok(output)
}

/// The header of such a file.
pub fn synthetic_header(shape: &str, kind: TensorType) -> Result<Header> {
    let known = synthetic::SHAPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(shape));
    let names = || synthetic::SHAPES.iter().map(|shape| shape.0).collect::<Vec<_>>().join(", ");
    let (_, dimensions) = known
        .ok_or_else(|| error!(InvalidArgument, "unknown shape \"{shape}\"; the choices are {}", names()))?;
    synthetic::header(dimensions, kind)
}

/// Read bandwidth in bytes a second: the best of several passes over a buffer far larger than any CPU cache. Each
/// thread reads four sequential streams at once, since a core fetches several faster than one.
fn memory_bandwidth(threads: usize) -> Result<f64> {
    const BYTES: usize = 384 << 20;
    let lines = try_filled([1u64; 8], BYTES / 64)?;
    let read = |chunk: &[[u64; 8]]| {
        let stream_len = chunk.len() / 4;
        let mut sums = [0u64; 8];
        for at in 0..stream_len {
            for line in [0, 1, 2, 3].map(|quarter| &chunk[quarter * stream_len + at]) {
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
                .for_each(|chunk| drop(scope.spawn(move || read(chunk))))
        });
        BYTES as f64 * 1000.0 / (now_ms() - began)
    };
    Ok((0..8).map(pass).fold(0.0, f64::max))
}

/// By the nearest-rank method. `fraction` is from 0 to 1.
fn percentile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((fraction * sorted.len() as f64).ceil() as usize).max(1) - 1]
}

fn p50_and_p95(samples: &[f64]) -> Value {
    json!({ "p50": percentile(samples, 0.5), "p95": percentile(samples, 0.95) })
}

/// A request that always runs to its end and bypasses the prefix cache. Its content does not affect speed.
fn request(model: &Model, prompt: usize, tokens: usize) -> Request {
    let vocab_size = model.loaded.tokenizer.len();
    let input =
        Input::Tokens((0..prompt).map(|index| ((100 + index * 7919) % vocab_size) as Token).collect());
    let settings =
        GenerationConfig { max_tokens: Some(tokens), ignore_eos: true, ..GenerationConfig::default() };
    Request {
        cache_prompt: false,
        adapter: model.loaded.adapters.first().cloned(),
        ..Request::new(input, settings)
    }
}

/// Decode throughput in tokens a second: the median of three short replies.
pub fn decode_speed(model: &mut Model) -> Result<f64> {
    let tokens = (model.loaded.placement.context_length / 2).clamp(1, 64);
    let run = |_| Ok(model.generate(0, request(model, 1, tokens), |_| Ok(()))?.decode_tokens_per_second);
    Ok(percentile(&(0..3).map(run).collect::<Result<Vec<_>>>()?, 0.5))
}

impl Benchmark {
    pub fn run(&self, files: &ModelFiles, options: &LoadOptions, progress: Progress) -> Result<Value> {
        let spec = arch::describe(&files.header()?)?;
        refuse_speech_model(files, &spec)?;
        let trained_context = spec.context_length;
        ensure!(
            self.tokens < trained_context - 1,
            InvalidArgument,
            "the model's context of {trained_context} has no room for {} tokens",
            self.tokens
        );
        // A prompt that would not fit is shortened.
        let mut prompts: Vec<_> =
            self.prompts.iter().map(|&prompt| prompt.min(trained_context - self.tokens - 1)).collect();
        prompts.dedup();
        let context_length = prompts.iter().max().map(|longest| longest + self.tokens + 1);
        let options = LoadOptions { context_length, draft: None, ..options.clone() };
        let start = || -> Result<(Model, f64)> {
            let began = now_ms();
            let mut model = Model::new(files.load(&options)?, &options, now_ms);
            model.generate(0, request(&model, 1, 1), |_| Ok(()))?;
            Ok((model, now_ms() - began))
        };
        let is_cold = files.paths.iter().all(|path| system::evict_from_page_cache(path));
        progress("Starting cold, then warm", 0, 2);
        let cold_start_ms = Some(start()?.1).filter(|_| is_cold);
        progress("Starting cold, then warm", 1, 2);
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
            "backend": model.loaded.placement.name(),
            "gpuLayers": model.loaded.placement.gpu_layers,
            "simd": Isa::best().name(),
            "threads": thread_count(&options),
            "fileBytes": files.bytes(),
            "coldStartMs": cold_start_ms,
            "warmStartMs": warm_start_ms,
            "peakMemoryBytes": system::peak_memory_bytes(),
            "cacheBytes": model.loaded.backend.cache_bytes(),
            // Measured after the peak is read, since it allocates a large buffer.
            "bandwidthBytesPerSecond": memory_bandwidth(thread_count(&options))?,
            "gpu": gpu::profile(&mut model, &results)?,
            "results": results,
        }))
    }

    /// Measures one prompt length.
    fn time(&self, model: &mut Model, prompt: usize) -> Result<Value> {
        let mut first_token_ms = Vec::new();
        let mut between_tokens_ms = Vec::new();
        let mut prefill = Vec::new();
        let mut decode = Vec::new();
        let mut tokens_per_joule = Vec::new();
        let began = now_ms();
        let is_done = |runs: usize| {
            self.repeats.map_or(runs >= MAX_RUNS || now_ms() - began > BUDGET_MS, |repeats| runs >= repeats)
        };
        while first_token_ms.is_empty() || !is_done(first_token_ms.len()) {
            let mut times = Vec::new();
            let mut joules_before = None;
            let reply = model.generate(0, request(model, prompt, self.tokens + 1), |_| {
                if times.is_empty() {
                    joules_before = system::joules();
                }
                times.push(now_ms());
                Ok(())
            })?;
            let joules = system::joules().zip(joules_before).map(|(after, before)| after - before);
            tokens_per_joule
                .extend(joules.filter(|&joules| joules > 0.0).map(|joules| self.tokens as f64 / joules));
            between_tokens_ms.extend(times.windows(2).map(|pair| pair[1] - pair[0]));
            first_token_ms.push(reply.first_token_ms);
            prefill.push(reply.prefill_tokens_per_second);
            decode.push(reply.decode_tokens_per_second);
        }
        Ok(json!({
            "promptTokens": prompt,
            "runs": first_token_ms.len(),
            "firstTokenMs": p50_and_p95(&first_token_ms),
            "betweenTokensMs": p50_and_p95(&between_tokens_ms),
            "prefillTokensPerSecond": percentile(&prefill, 0.5),
            "decodeTokensPerSecond": percentile(&decode, 0.5),
            "tokensPerJoule": (!tokens_per_joule.is_empty()).then(|| percentile(&tokens_per_joule, 0.5)),
        }))
    }
}
