//! A short check, at load, that a driver computes what the reference does.

use std::future::poll_fn;

use minnow_engine::{
    Result, Token,
    backend::{Backend, Batch, Capacity, Selection},
    ensure,
    generation::{Random, Sampler, Sampling},
    pages::CacheSize,
    plan::{Op, Plan},
    reference::Reference,
};

use crate::{Device, Gpu};

/// Of the logits' size. Rounding to int8 makes about a quarter of this, and a fault makes far more.
const TOLERANCE: f32 = 0.1;

async fn run(gpu: &mut Gpu, batch: Batch) -> Result<()> {
    gpu.submit(batch)?;
    poll_fn(|context| gpu.poll(context.waker())).await
}

pub async fn known_answer(device: Device, plan: Plan) -> Result<()> {
    const PAGES: usize = 6;
    let cache = CacheSize { pages: PAGES, window_pages: PAGES, states: 2 };
    let mut gpu = Gpu::new(&device, plan.clone(), Capacity { rows: 16, outputs: 16, cache, chooses: true })?;
    let (mut reference, mut random) = (Reference::new(plan.clone())?, Random::new(0));
    for (id, weight) in plan.weights.iter().enumerate().filter(|(_, weight)| weight.rows > 0) {
        let mut products = plan.ops.iter().filter(|op| matches!(op, Op::MatMul { .. } | Op::Experts { .. }));
        let is_multiplied = products.any(|op| op.weights().any(|weight| weight == id));
        let size = if is_multiplied { (weight.columns as f32).sqrt().recip() } else { 1.0 };
        let bytes = weight.kind.random(weight.columns * weight.rows, size, &mut random);
        gpu.load(id, 0, &bytes)?;
        reference.load(id, 0, &bytes)?;
    }

    // A prompt, and then a token deep enough for two spans. Every page is the one that the prompt filled.
    let tokens: Vec<Token> = (0..16).collect();
    let mut batches = [Batch::default(), Batch::default()];
    batches[0].push(&tokens, 0, &[0], 12);
    batches[1].push(&tokens[..1], 16 * PAGES - 1, &[0; PAGES], 1).state_after = 1;
    for batch in &batches {
        run(&mut gpu, batch.clone()).await?;
        reference.run(batch.clone())?;
        for output in 0..batch.rows.iter().filter(|row| row.wants_logits).count() {
            let (found, expected) = (gpu.logits(output), reference.logits(output));
            let error: f32 = found.iter().zip(&*expected).map(|(x, y)| (x - y) * (x - y)).sum();
            let size: f32 = expected.iter().map(|y| y * y).sum();
            ensure!(
                error <= TOLERANCE * TOLERANCE * size,
                BackendUnavailable,
                "WebGPU gave a wrong answer to a check"
            );
        }
    }

    if gpu.selection() == Selection::Logits {
        return Ok(());
    }
    let [_, mut batch] = batches;
    let sampler = Sampler::new(Sampling { temperature: 2.0, ..Sampling::default() }, &[]);
    let expected = sampler.choose(gpu.logits(0));
    batch.choices.extend(sampler.choice(plan.vocabulary(), 0));
    run(&mut gpu, batch).await?;
    ensure!(gpu.chosen() == [expected], BackendUnavailable, "WebGPU chose a wrong token in a check");
    Ok(())
}
