//! The tuner's search: which candidates to time, on how much work, and when to stop. It sees the GPU only through
//! a [`Bench`].
//!
//! Every kernel gets its first candidate before any gets its second, so a short budget still covers them all. A
//! candidate is checked before it is timed. Noise only ever adds time, so each keeps its least sample, and the
//! close ones are timed again.

use std::{
    cell::Cell,
    future::poll_fn,
    task::{Poll, Waker},
};

use minnow_engine::{
    Error, ErrorCode, Result,
    tuning::{KernelTuning, Outcome, Trial},
};

use crate::timer::Elapsed;

/// How many trials ahead shaders are compiled. Any that the budget never reaches delay the model's own.
const COMPILE_AHEAD: usize = 4;
/// The first sample is this small, since the adapter may be a million times slower than the next one.
const FIRST_WORK: f64 = 65_536.0;
/// A sample is at least this long, which is 15 or more of a browser's coarsened timestamps.
const MIN_SAMPLE_MS: f64 = 2.0;
/// And at most this long, however bad the clock: it is one submission.
const MAX_SAMPLE_MS: f64 = 200.0;
/// A candidate's first sample is sized by the last candidate's speed, and it may be many times slower.
const MAX_FIRST_SAMPLE_MS: f64 = 25.0;
const MAX_REPEATS: f64 = 1024.0;
/// After the first round, and after the lanes, the candidates within so many times the best are timed again.
const RETIMED_WITHIN: [f64; 2] = [2.0, 1.2];

/// One problem to tune.
pub struct Task {
    /// It has a trial for each candidate: [`Outcome::Skipped`], or a fault that is already known.
    pub tuning: KernelTuning,
    /// Other numbers of lanes, which are tried on the fastest candidate.
    pub other_lanes: Vec<usize>,
    /// Its multiply-adds.
    pub work: f64,
    /// How many rounds it waits, since it matters less than others.
    pub delay: usize,
}

/// Runs trials. A task is named by its index.
#[expect(async_fn_in_trait, reason = "a tuner stays on one thread")]
pub trait Bench {
    fn now(&self) -> f64;
    /// The smallest step of [`now`](Self::now).
    fn clock_resolution(&self) -> f64;
    fn start_compiling(&mut self, task: usize, trial: &Trial);
    fn poll_compiled(&mut self, task: usize, trial: &Trial, waker: &Waker) -> Poll<Result<()>>;
    /// Whether it gives the right answer.
    async fn check(&mut self, task: usize, trial: &Trial) -> Result<bool>;
    /// Times about `amount` runs, which may be a small part of one. Also returns the exact amount.
    async fn time(&mut self, task: usize, trial: &Trial, amount: f64) -> Result<(Elapsed, f64)>;
    /// The milliseconds for a submission with no work to come back.
    async fn time_readback(&mut self) -> Result<f64>;
}

/// Tuning ends when it has kept the GPU busy for the budget, or when a load has waited that long for it. Until the
/// load waits, as during a download, compiling is free.
pub struct Budget {
    ms: f64,
    deadline: Cell<f64>,
}

impl Budget {
    pub fn new(ms: f64) -> Self {
        Self { ms, deadline: Cell::new(f64::INFINITY) }
    }

    /// Says that a load waits from `now` on.
    pub fn hurry(&self, now: f64) {
        self.deadline.set(self.deadline.get().min(now + self.ms));
    }
}

struct Search<'a, B> {
    bench: &'a mut B,
    budget: &'a Budget,
    tasks: &'a mut [Task],
    spent_ms: f64,
    /// The least time of a submission, which the host's clock adds to every sample.
    overhead_ms: f64,
    /// How long a sample must be if only the host's clock times it.
    wall_sample_ms: f64,
    /// How much work the next sample should have, judging by the last.
    sample_work: f64,
}

/// Fills in the tasks' trials, and returns the usual time of a readback. It fails only if the device is lost, and
/// the trial that was running then says so.
pub async fn search(bench: &mut impl Bench, tasks: &mut [Task], budget: &Budget) -> Result<f64> {
    let mut waits = [0.0; 3];
    for wait in &mut waits {
        *wait = bench.time_readback().await?;
    }
    waits.sort_by(f64::total_cmp);
    let [overhead_ms, usual, longest] = waits;
    // A browser that looks for results only now and then rounds every time up to its own period.
    let uncertainties = [10.0 * bench.clock_resolution(), 4.0 * (longest - overhead_ms), 3.0 * overhead_ms];
    let wall_sample_ms = uncertainties.into_iter().fold(MIN_SAMPLE_MS, f64::max).min(MAX_SAMPLE_MS);
    let mut search =
        Search { bench, budget, tasks, spent_ms: 0.0, overhead_ms, wall_sample_ms, sample_work: FIRST_WORK };
    search.try_candidates().await?;
    search.time_again(RETIMED_WITHIN[0]).await?;
    search.try_lanes().await?;
    search.time_again(RETIMED_WITHIN[1]).await?;
    Ok(usual)
}

impl<B: Bench> Search<'_, B> {
    fn is_over(&self) -> bool {
        self.spent_ms >= self.budget.ms || self.bench.now() >= self.budget.deadline.get()
    }

    fn trial(&self, (task, index): (usize, usize)) -> Trial {
        self.tasks[task].tuning.trials[index].clone()
    }

    async fn try_candidates(&mut self) -> Result<()> {
        // Whatever the budget, one candidate is timed, since without one the GPU cannot be compared with the CPU.
        for index in 0..self.tasks.first().map_or(0, |task| task.tuning.trials.len()) {
            if self.tasks[0].tuning.best_ms().is_none() {
                self.try_once((0, index), true).await?;
            }
        }
        let mut order = Vec::new();
        for (task, Task { tuning, delay, .. }) in self.tasks.iter().enumerate() {
            order.extend((0..tuning.trials.len()).map(|index| (index + delay, task, index)));
        }
        order.sort_unstable();
        for (at, &(_, task, index)) in order.iter().enumerate() {
            if self.is_over() {
                break;
            }
            for &(_, task, index) in order[at..].iter().take(1 + COMPILE_AHEAD) {
                let trial = self.trial((task, index));
                if trial.outcome == Outcome::Skipped {
                    self.bench.start_compiling(task, &trial);
                }
            }
            self.try_once((task, index), false).await?;
        }
        Ok(())
    }

    async fn try_lanes(&mut self) -> Result<()> {
        for task in 0..self.tasks.len() {
            let Some(best) = self.tasks[task].tuning.fastest(|_| true).cloned() else { continue };
            for lanes in self.tasks[task].other_lanes.clone() {
                if !self.is_over() {
                    let trials = &mut self.tasks[task].tuning.trials;
                    trials.push(Trial { lanes, outcome: Outcome::Skipped, ..best.clone() });
                    let index = trials.len() - 1;
                    self.try_once((task, index), false).await?;
                }
            }
        }
        Ok(())
    }

    async fn time_again(&mut self, within: f64) -> Result<()> {
        for task in 0..self.tasks.len() {
            let tuning = &self.tasks[task].tuning;
            let limit = within * tuning.best_ms().unwrap_or(0.0);
            let is_close = |&index: &usize| tuning.trials[index].outcome.ms().is_some_and(|ms| ms <= limit);
            let close: Vec<_> = (0..tuning.trials.len()).filter(is_close).collect();
            for &index in close.iter().filter(|_| close.len() > 1) {
                if !self.is_over() {
                    let outcome = self.measure((task, index), false).await;
                    self.record((task, index), outcome)?;
                }
            }
        }
        Ok(())
    }

    /// Compiles, checks and times a candidate, unless it has been tried.
    async fn try_once(&mut self, at @ (task, _): (usize, usize), is_required: bool) -> Result<()> {
        let trial = self.trial(at);
        if trial.outcome != Outcome::Skipped {
            return Ok(());
        }
        let outcome = async {
            let has_compiled = poll_fn(|context| match !is_required && self.is_over() {
                true => Poll::Ready(Ok(false)),
                false => self.bench.poll_compiled(task, &trial, context.waker()).map_ok(|()| true),
            });
            if !has_compiled.await? {
                return Ok(Outcome::Skipped);
            }
            if !self.bench.check(task, &trial).await? {
                return Ok(Outcome::Wrong);
            }
            self.measure(at, is_required).await
        };
        let outcome = outcome.await;
        self.record(at, outcome)
    }

    /// Runs more and more work, until a sample is long enough to trust or the budget ends.
    async fn measure(&mut self, at @ (task, _): (usize, usize), is_required: bool) -> Result<Outcome> {
        let trial = self.trial(at);
        let work = self.tasks[task].work;
        let mut wanted = (self.sample_work / work).min(MAX_REPEATS);
        loop {
            let (Elapsed { wall_ms, busy_ms }, amount) = self.bench.time(task, &trial, wanted).await?;
            // A timestamp that disagrees with the host's clock is from a faulty counter.
            let (ms, sample_ms) =
                match busy_ms.filter(|&ms| ms <= wall_ms + self.bench.clock_resolution() + 1.0) {
                    Some(ms) => (ms, MIN_SAMPLE_MS),
                    None => ((wall_ms - self.overhead_ms).max(0.0), self.wall_sample_ms),
                };
            self.spent_ms += ms;
            // Where results come in bursts, the work may have taken all of a wait that seems to be overhead.
            let longest_ms = if sample_ms > MIN_SAMPLE_MS { wall_ms } else { ms };
            let growth = (1.25 * sample_ms / ms).min((2.0 * MAX_SAMPLE_MS / longest_ms).min(16.0));
            self.sample_work = work * amount * growth * (MAX_FIRST_SAMPLE_MS / sample_ms).min(1.0);
            if ms >= 0.5 * sample_ms || wanted >= MAX_REPEATS {
                // A sample that stays too short to trust gives only an upper bound.
                return Ok(Outcome::Timed(ms.max(0.5 * sample_ms) / amount));
            }
            if !is_required && self.is_over() {
                return Ok(Outcome::Skipped);
            }
            wanted = (amount.max(wanted) * growth).min(MAX_REPEATS);
        }
    }

    /// A fault rules a candidate out at every shape of its kernel. Fails if the device was lost.
    fn record(&mut self, at @ (task, index): (usize, usize), result: Result<Outcome>) -> Result<()> {
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(Error { code: ErrorCode::DeviceLost, .. }) => Outcome::LostDevice,
            Err(_) => Outcome::Refused,
        };
        let Trial { candidate, outcome: before, .. } = self.trial(at);
        if let Outcome::Timed(ms) = outcome {
            self.tasks[task].tuning.trials[index].outcome = Outcome::Timed(before.ms().unwrap_or(ms).min(ms));
        } else if outcome.is_fault() {
            let kernel = self.tasks[task].tuning.kernel.clone();
            let of_kernel = self.tasks.iter_mut().filter(|task| task.tuning.kernel == kernel);
            let trials = of_kernel.flat_map(|task| &mut task.tuning.trials);
            trials.filter(|trial| trial.candidate == candidate).for_each(|trial| trial.outcome = outcome);
        }
        if outcome == Outcome::LostDevice { result.map(drop) } else { Ok(()) }
    }
}
