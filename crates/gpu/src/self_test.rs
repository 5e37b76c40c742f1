//! A self-test at load: runs a miniature model with random weights, and compares the GPU's logits and sampled
//! token with the reference back end's. It catches a driver that miscompiles a shader.

use std::future::poll_fn;

use minnow_engine::{
    Result, Token,
    backend::{Backend, Capacity, SamplingSupport},
    batch::Batch,
    ensure,
    generation::{Sampler, SamplerConfig},
    kv_cache::KvCacheSize,
    plan::{Op, Plan},
    random::Random,
    reference::Reference,
};

use crate::{Device, Gpu};

/// The largest relative L2 error of the logits. Rounding activations to int8 causes about a quarter of this,
/// and a fault causes far more.
const TOLERANCE: f32 = 0.1;

async fn run(gpu: &mut Gpu, batch: Batch) -> Result<()> {
    gpu.submit(batch)?;
    poll_fn(|context| gpu.poll(context.waker())).await
}

pub async fn compare_with_reference(device: Device, plan: Plan) -> Result<()> {
    const PAGES: usize = 6;
    let cache = KvCacheSize { pages: PAGES, window_pages: PAGES, states: 2 };
    let mut gpu = Gpu::new(&device, plan.clone(), Capacity { rows: 16, outputs: 16, cache, samples: true })?;
    let mut reference = Reference::new(plan.clone())?;
    let mut random = Random::new(0);
    for (id, weight) in plan.weights.iter().enumerate().filter(|(_, weight)| weight.rows > 0) {
        let mut matmuls = plan.ops.iter().filter(|op| matches!(op, Op::MatMul { .. } | Op::Moe { .. }));
        let is_multiplied = matmuls.any(|op| op.weights().any(|weight| weight == id));
        let size = if is_multiplied { (weight.columns as f32).sqrt().recip() } else { 1.0 };
        let bytes = weight.kind.random(weight.columns * weight.rows, size, &mut random);
        gpu.load(id, 0, &bytes)?;
        reference.load(id, 0, &bytes)?;
    }

    // Prefill, then a decode step deep enough for two KV splits. Its block table repeats the page that
    // prefill filled.
    let tokens: Vec<Token> = (0..16).collect();
    let mut batches = [Batch::default(), Batch::default()];
    batches[0].push(&tokens, 0, &[0], 12);
    batches[1].push(&tokens[..1], 16 * PAGES - 1, &[0; PAGES], 1).state_out = 1;
    for batch in &batches {
        run(&mut gpu, batch.clone()).await?;
        reference.run(batch.clone())?;
        for output in 0..batch.rows.iter().filter(|row| row.wants_logits).count() {
            let found = gpu.logits(output);
            let expected = reference.logits(output);
            let error: f32 = found.iter().zip(&*expected).map(|(x, y)| (x - y) * (x - y)).sum();
            let size: f32 = expected.iter().map(|y| y * y).sum();
            ensure!(
                error <= TOLERANCE * TOLERANCE * size,
                BackendUnavailable,
                "WebGPU gave a wrong answer to a check"
            );
        }
    }

    if gpu.sampling_support() == SamplingSupport::Logits {
        return Ok(());
    }
    let [_, mut batch] = batches;
    let sampler = Sampler::new(SamplerConfig { temperature: 2.0, ..SamplerConfig::default() }, &[]);
    let expected = sampler.sample(gpu.logits(0));
    batch.sampling_params.extend(sampler.sampling_params(plan.vocab_size(), 0));
    run(&mut gpu, batch).await?;
    ensure!(gpu.sampled_tokens() == [expected], BackendUnavailable, "WebGPU chose a wrong token in a check");
    Ok(())
}
