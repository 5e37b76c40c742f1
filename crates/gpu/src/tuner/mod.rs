//! Autotuning, as in TVM and Triton: each device times the candidates for a model's kernels at their real shapes,
//! and keeps the fastest that gives the right answer. The host stores what was found, so this runs once.

mod bench;
pub mod search;

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use minnow_engine::{
    ErrorCode, Result,
    backend::Capacity,
    kv_cache::KvCacheSize,
    limits::{MAX_DRAFT_TOKENS, MAX_PREFILL_ROWS},
    plan::Plan,
    tuning::{GpuTuner, GpuTuning, KernelTuning, Outcome, Speed, Trial, TuningJob},
};

use self::{
    bench::DeviceBench,
    search::{Budget, Task, search},
};
use crate::{
    Device,
    candidates::{Form, Problem, Target, Tokens},
    cases::TIMED_PREFILL_ROWS,
    kernels::Program,
    timer::Clock,
};

/// A matvec of fewer weights takes a GPU less time than one more dispatch would.
const MIN_WORK_TO_PREPARE: f64 = (1 << 17) as f64;

/// A plan's program for batches of every size, with a KV cache too small to be split.
pub(crate) fn general_program(plan: &Plan, target: &Target) -> Result<Program> {
    let cache = KvCacheSize { pages: 1, window_pages: 1, states: 1 };
    let capacity = Capacity { rows: MAX_PREFILL_ROWS, outputs: 1 + MAX_DRAFT_TOKENS, cache, samples: true };
    Program::new(plan, capacity, target)
}

/// The tuning of one plan, in progress. When it ends, the device uses what it chose.
pub struct Tuner {
    clock: Clock,
    budget: Rc<Budget>,
    work: Pin<Box<dyn Future<Output = Result<GpuTuning>>>>,
}

impl Tuner {
    pub fn start(device: &Device, job: TuningJob, clock: Clock) -> Self {
        let budget = Rc::new(Budget::new(job.budget_ms));
        Self { clock, work: Box::pin(tune(device.clone(), job, clock, Rc::clone(&budget))), budget }
    }
}

impl GpuTuner for Tuner {
    fn hurry(&mut self) {
        self.budget.hurry((self.clock)());
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<GpuTuning>> {
        self.work.as_mut().poll(&mut Context::from_waker(waker))
    }
}

fn task(problem: &Problem, target: &Target) -> Task {
    let kernel = problem.kernel();
    let mut other_lanes = problem.lanes();
    let lanes = other_lanes.remove(0);
    let trial = |candidate: String| {
        let outcome = target.fault(&kernel, &candidate).unwrap_or(Outcome::Skipped);
        Trial { candidate, lanes, outcome }
    };
    let mut candidates = problem.candidates(target.features);
    if matches!(problem, Problem::MatMul(Tokens::One, _)) && problem.timed_work() < MIN_WORK_TO_PREPARE {
        candidates.retain(|candidate| candidate.form() == Some(Form::Fused));
    }
    let trials = candidates.iter().map(ToString::to_string).map(trial).collect();
    Task {
        tuning: KernelTuning { kernel, shape: problem.shape(), trials, is_finished: false },
        other_lanes,
        work: problem.timed_work(),
        delay: match problem {
            Problem::MatMul(Tokens::One | Tokens::Many, _) => 0,
            Problem::Attention { .. } => 1,
            Problem::MatMul(Tokens::Few, _) => 2,
        },
    }
}

async fn tune(device: Device, job: TuningJob, clock: Clock, budget: Rc<Budget>) -> Result<GpuTuning> {
    let TuningJob { plan, mut kernels, mut readback_ms, .. } = job;
    let mut problems = general_program(&plan, &Target { tuning: Rc::default(), ..device.target() })?.problems;
    // Decode's first, and then the more work the sooner.
    let importance = |&(problem, uses): &(Problem, usize)| {
        let work = problem.timed_work() * uses as f64;
        (!matches!(problem, Problem::MatMul(Tokens::One, _)), u64::MAX - work as u64)
    };
    problems.sort_by_key(importance);
    let target = Target { tuning: kernels.as_slice().into(), ..device.target() };
    let mut untuned: Vec<Problem> = Vec::new();
    let mut tasks: Vec<Task> = Vec::new();
    for (problem, _) in &problems {
        let is_finished = kernels.iter().any(|tuning| tuning.is_finished && problem.is(tuning));
        if !is_finished && !tasks.iter().any(|task| problem.is(&task.tuning)) {
            untuned.push(*problem);
            tasks.push(task(problem, &target));
        }
    }

    let began = clock();
    let mut is_device_lost = false;
    if !tasks.is_empty() {
        match search(&mut DeviceBench::new(&device, clock, &untuned), &mut tasks, &budget).await {
            Ok(ms) => readback_ms = ms,
            Err(error) if error.code == ErrorCode::DeviceLost => is_device_lost = true,
            Err(error) => return Err(error),
        }
    }
    let tuning_ms = (!tasks.is_empty()).then(|| clock() - began);
    kernels.retain(|tuning| !untuned.iter().any(|problem| problem.is(tuning)));
    kernels
        .extend(tasks.into_iter().map(|task| KernelTuning { is_finished: !is_device_lost, ..task.tuning }));
    device.handles.tuning.replace(kernels.as_slice().into());

    let [decode, prefill] = [false, true].map(|is_prefill| estimate(&problems, &kernels, is_prefill));
    if let Some((_, decode_rate)) = decode {
        device.handles.rates.set([decode_rate, prefill.map_or(decode_rate, |(_, rate)| rate)]);
    }
    let target = device.target();
    let mut chosen = Vec::new();
    for (index, tuning) in kernels.iter().enumerate() {
        if let Some((problem, _)) = problems.iter().find(|(problem, _)| problem.is(tuning)) {
            let choice = target.choose(problem).ok().map(|(candidate, lanes)| (candidate.to_string(), lanes));
            let is_choice = |trial: &Trial| choice == Some((trial.candidate.clone(), trial.lanes));
            chosen.push((index, tuning.trials.iter().position(is_choice)));
        }
    }
    let speed = decode.map(|(decode_ms, _)| Speed {
        decode_ms,
        prefill_ms: prefill.map(|(ms, _)| ms / TIMED_PREFILL_ROWS as f64),
    });
    Ok(GpuTuning { kernels, chosen, readback_ms, speed, tuning_ms, is_device_lost })
}

/// The milliseconds of a step of decode or of prefill, and its multiply-adds in each. A matmul that was not timed
/// is taken to run at the rate of those that were.
fn estimate(problems: &[(Problem, usize)], kernels: &[KernelTuning], is_prefill: bool) -> Option<(f64, f64)> {
    let mut attention_ms = 0.0;
    let mut timed_ms = 0.0;
    let mut timed_work = 0.0;
    let mut work = 0.0;
    for &(problem, uses) in problems {
        if problem.is_prefill() != is_prefill || matches!(problem, Problem::MatMul(Tokens::Few, _)) {
            continue;
        }
        let best_ms = kernels.iter().find(|tuning| problem.is(tuning)).and_then(KernelTuning::best_ms);
        let ms = best_ms.unwrap_or(0.0) * uses as f64;
        if let Problem::Attention { .. } = problem {
            attention_ms += ms;
        } else {
            work += problem.timed_work() * uses as f64;
            timed_work += best_ms.map_or(0.0, |_| problem.timed_work() * uses as f64);
            timed_ms += ms;
        }
    }
    (timed_ms > 0.0).then(|| (timed_ms * work / timed_work + attention_ms, timed_work / timed_ms))
}
