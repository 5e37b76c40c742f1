//! The self-test at every load, which catches a driver that miscompiles a shader. It compares the GPU with the
//! reference back end twice: on each chosen matmul and attention kernel alone, wide enough to fill every lane; and
//! on a miniature of the model, which runs every other kernel and samples a token.
//! An image encoder has only the first.

use std::future::poll_fn;

use minnow_engine::{
    Error, Result, Token,
    backend::{Backend, Capacity, SamplingSupport},
    batch::Batch,
    ensure, error,
    generation::{Sampler, SamplerConfig},
    kv_cache::KvCacheSize,
    plan::Plan,
    random::Random,
    reference::Reference,
};

use crate::{
    Device, Gpu,
    candidates::{Candidate, Form, Problem},
    cases::{Check, is_close, random_weights, relative_error},
};

/// The largest relative L2 error of the miniature's logits, beyond what rounding activations to int8 explains.
const TOLERANCE: f32 = 0.01;

fn wrong_answer() -> Error {
    error!(BackendUnavailable, "WebGPU gave a wrong answer to a check")
}

pub async fn self_test(device: Device, problems: Vec<Problem>, miniature: Plan) -> Result<()> {
    let target = device.target();
    // All are submitted before any is awaited, since some browsers take long over each wait.
    let mut started = Vec::new();
    for problem in problems {
        let (candidate, lanes) = target.choose(&problem)?;
        let check = Check::new(problem);
        let program = check.case.program(&target, candidate, lanes)?;
        poll_fn(|context| device.poll_compiled(check.case.kernels(&program), context.waker())).await?;
        started.push((check.start(&device, candidate, lanes)?, check, candidate));
    }
    for (gpu, mut check, candidate) in started {
        if !check.passes(gpu, candidate).await? {
            return Err(wrong_answer());
        }
    }
    if miniature.ops.is_empty() { Ok(()) } else { check_miniature(&device, miniature).await }
}

async fn run(gpu: &mut Gpu, batch: Batch) -> Result<()> {
    gpu.submit(batch)?;
    poll_fn(|context| gpu.poll(context.waker())).await
}

async fn check_miniature(device: &Device, plan: Plan) -> Result<()> {
    const ROWS: usize = 17;
    const PAGES: usize = 6;
    let cache = KvCacheSize { pages: PAGES, window_pages: PAGES, states: 2 };
    let mut gpu = Gpu::new(device, plan.clone(), Capacity { rows: ROWS, outputs: 16, cache, samples: true })?;
    let program = &gpu.runner.program;
    poll_fn(|context| device.poll_compiled(program.kernels(), context.waker())).await?;
    let target = device.target();
    let form = |problem| target.choose(problem).ok().and_then(|(candidate, _)| Candidate::form(candidate));
    let rounds = program.problems.iter().any(|(problem, _)| form(problem).is_some_and(Form::is_packed));

    let weights = random_weights(&plan, &mut Random::new(0));
    weights.iter().try_for_each(|(id, bytes)| gpu.load(*id, 0, bytes))?;
    // Prefill, then a decode step deep enough for two KV splits. Its block table repeats a page that prefill
    // filled.
    let tokens: Vec<Token> = (0..ROWS as Token).collect();
    let mut batches = [Batch::default(), Batch::default()];
    batches[0].push(&tokens, 0, &[0, 1], 5);
    batches[1].push(&tokens[..1], 16 * PAGES - 1, &[0; PAGES], 1).state_out = 1;
    let outputs = |batch: &Batch| 0..batch.rows.iter().filter(|row| row.wants_logits).count();
    let reference_logits = |quantises_activations| {
        let mut reference = Reference::new(plan.clone())?;
        reference.quantises_activations = quantises_activations;
        weights.iter().try_for_each(|(id, bytes)| reference.load(*id, 0, bytes))?;
        let mut logits = Vec::new();
        for batch in &batches {
            reference.run(batch.clone())?;
            logits.extend(outputs(batch).map(|output| reference.logits(output).to_vec()));
        }
        Result::Ok(logits)
    };
    let expected = reference_logits(false)?;
    // Layers amplify rounding, so the GPU cannot follow a reference that rounds. That reference shows how far
    // rounding alone moves this model's logits, and the GPU may be twice as far off.
    let rounded = if rounds { reference_logits(true)? } else { Vec::new() };
    let errors = rounded.iter().zip(&expected).map(|(rounded, exact)| relative_error(rounded, exact));
    let tolerance = TOLERANCE + 2.0 * errors.fold(0.0, f32::max);
    let mut expected = expected.iter();
    for batch in &batches {
        run(&mut gpu, batch.clone()).await?;
        let mut pairs = outputs(batch).zip(&mut expected);
        if !pairs.all(|(output, expected)| is_close(gpu.logits(output), expected, tolerance)) {
            return Err(wrong_answer());
        }
    }

    if gpu.sampling_support() == SamplingSupport::Logits {
        return Ok(());
    }
    let [_, mut batch] = batches;
    let config = SamplerConfig { temperature: 2.0, repeat_penalty: 1.5, ..SamplerConfig::default() };
    let sampler = Sampler::new(config, &tokens);
    let expected = sampler.sample(gpu.logits(0));
    batch.sampling_params.extend(sampler.sampling_params(plan.vocab_size(), 0, &[]));
    run(&mut gpu, batch).await?;
    let is_right = gpu.samples().iter().map(|sample| sample.token).eq([expected]);
    ensure!(is_right, BackendUnavailable, "WebGPU chose a wrong token in a check");
    Ok(())
}
