//! The tuner's search, on a simulated GPU whose times and faults are given.

use std::task::{Poll, Waker};

use minnow_engine::{
    ErrorCode, Result, error,
    random::Random,
    tuning::{KernelTuning, Outcome, Trial},
};
use minnow_gpu::{
    Elapsed,
    search::{Bench, Budget, Task, search},
};
use minnow_native::devices::wait;

use crate::support::{assert_close, assert_refused};

/// A candidate's name, and its milliseconds at 32 lanes. At 8 lanes it takes three quarters of that.
const CANDIDATES: [(&str, f64); 5] = [("a", 0.10), ("b", 0.13), ("c", 0.07), ("d", 0.30), ("e", 0.02)];

struct Simulated {
    now: f64,
    /// Multiplies every candidate's time.
    slowness: f64,
    has_timestamps: bool,
    clock_tick_ms: f64,
    /// Finished work is noticed only at multiples of this.
    poll_ms: f64,
    compile_ms: f64,
    /// The chance that a sample is disturbed, and takes three times as long.
    noise: f64,
    wrong: &'static str,
    loses_device: &'static str,
    random: Random,
    compiled: Vec<(String, f64)>,
    /// The task and the candidate of every check and sample, and how long the GPU was busy with it.
    log: Vec<(usize, String, f64)>,
}

impl Default for Simulated {
    fn default() -> Self {
        Self {
            now: 0.0,
            slowness: 1.0,
            has_timestamps: true,
            clock_tick_ms: 0.1,
            poll_ms: 0.5,
            compile_ms: 20.0,
            noise: 0.0,
            wrong: "e",
            loses_device: "",
            random: Random::new(1),
            compiled: Vec::new(),
            log: Vec::new(),
        }
    }
}

impl Simulated {
    /// Returns the time by the coarse clock.
    fn run(&mut self, ms: f64) -> f64 {
        let began = self.now();
        self.now = (((self.now + ms) / self.poll_ms).floor() + 1.0) * self.poll_ms;
        self.now() - began
    }

    fn busy_ms(&self) -> f64 {
        self.log.iter().map(|entry| entry.2).sum()
    }
}

impl Bench for Simulated {
    fn now(&self) -> f64 {
        (self.now / self.clock_tick_ms).floor() * self.clock_tick_ms
    }

    fn clock_resolution(&self) -> f64 {
        self.clock_tick_ms
    }

    fn start_compiling(&mut self, _: usize, trial: &Trial) {
        if self.compiled.iter().all(|(name, _)| *name != trial.candidate) {
            let start = self.compiled.last().map_or(self.now, |(_, end)| end.max(self.now));
            self.compiled.push((trial.candidate.clone(), start + self.compile_ms));
        }
    }

    fn poll_compiled(&mut self, task: usize, trial: &Trial, _: &Waker) -> Poll<Result<()>> {
        self.start_compiling(task, trial);
        if self.compiled.iter().any(|(name, end)| *name == trial.candidate && *end <= self.now) {
            return Poll::Ready(Ok(()));
        }
        self.now += 1.0;
        Poll::Pending
    }

    async fn check(&mut self, task: usize, trial: &Trial) -> Result<bool> {
        self.run(0.0);
        self.log.push((task, trial.candidate.clone(), 0.0));
        if trial.candidate == self.loses_device {
            return Err(error!(DeviceLost, "the GPU device was lost"));
        }
        Ok(trial.candidate != self.wrong)
    }

    async fn time(&mut self, task: usize, trial: &Trial, amount: f64) -> Result<(Elapsed, f64)> {
        let (_, ms) = CANDIDATES.iter().find(|(name, _)| *name == trial.candidate).unwrap();
        let disturbance = if self.random.uniform() < self.noise { 3.0 } else { 1.0 };
        let ms = ms * self.slowness * amount * disturbance * if trial.lanes == 8 { 0.75 } else { 1.0 };
        self.log.push((task, trial.candidate.clone(), ms));
        let busy_ms = self.has_timestamps.then(|| (ms / 0.065).round() * 0.065);
        Ok((Elapsed { wall_ms: self.run(ms), busy_ms }, amount))
    }

    async fn time_readback(&mut self) -> Result<f64> {
        Ok(self.run(0.0))
    }
}

fn tasks(count: usize) -> Vec<Task> {
    let task = |index| {
        let trial =
            |(name, _): (&str, f64)| Trial { candidate: name.into(), lanes: 32, outcome: Outcome::Skipped };
        let trials = CANDIDATES.map(trial).into();
        let tuning =
            KernelTuning { kernel: "matvec".into(), shape: format!("{index}"), trials, is_finished: false };
        Task { tuning, other_lanes: vec![8], work: 1e7, delay: 0 }
    };
    (0..count).map(task).collect()
}

/// Tunes with a budget of a second. A load waits from `waits_at` on.
fn tune(bench: &mut Simulated, tasks: &mut [Task], waits_at: f64) -> Result<f64> {
    let budget = Budget::new(1000.0);
    budget.hurry(waits_at);
    wait(search(bench, tasks, &budget))
}

fn choice(task: &Task) -> Option<(&str, usize)> {
    task.tuning.fastest(|_| true).map(|trial| (&trial.candidate[..], trial.lanes))
}

#[test]
fn the_fastest_correct_candidate_wins_and_a_wrong_one_is_checked_only_once() {
    let mut bench = Simulated::default();
    let mut tasks = tasks(6);
    assert_close(tune(&mut bench, &mut tasks, 0.0).unwrap(), 0.5, 0.11, "the readback");
    for task in &tasks {
        assert_eq!((choice(task), task.tuning.trials[4].outcome), (Some(("c", 8)), Outcome::Wrong));
        assert_close(task.tuning.best_ms().unwrap(), 0.0525, 0.003, "its time");
    }
    assert_eq!(bench.log.iter().filter(|entry| entry.1 == "e").count(), 1);
}

#[test]
fn coarse_and_noisy_clocks_still_find_it() {
    let benches = [
        Simulated { noise: 0.15, ..Simulated::default() },
        Simulated { has_timestamps: false, clock_tick_ms: 1.0, ..Simulated::default() },
        // Firefox, during a download.
        Simulated { clock_tick_ms: 1.0, poll_ms: 100.0, ..Simulated::default() },
    ];
    for (index, mut bench) in benches.into_iter().enumerate() {
        let mut tasks = tasks(4);
        tune(&mut bench, &mut tasks, f64::INFINITY).unwrap();
        assert!(tasks.iter().all(|task| choice(task).unwrap().0 == "c"), "{index}");
    }
}

#[test]
fn work_that_hides_in_a_long_wait_is_neither_free_nor_multiplied_far() {
    for slowness in [0.1, 1.0, 30.0] {
        let mut bench = Simulated { has_timestamps: false, poll_ms: 100.0, slowness, ..Simulated::default() };
        let mut tasks = tasks(1);
        tune(&mut bench, &mut tasks, f64::INFINITY).unwrap();
        assert!(tasks[0].tuning.best_ms().unwrap() > 0.02 * slowness, "{slowness}");
        assert!(bench.log.iter().all(|entry| entry.2 < 500.0), "{slowness}");
    }
}

#[test]
fn the_budget_holds_however_slow_the_compiler_or_the_gpu() {
    let mut bench = Simulated { compile_ms: 400.0, ..Simulated::default() };
    let mut slow_compiler = tasks(20);
    tune(&mut bench, &mut slow_compiler, 0.0).unwrap();
    assert!((1000.0..1010.0).contains(&bench.now), "{}", bench.now);
    // Every kernel had its first two candidates before any had its third.
    assert!(slow_compiler.iter().all(|task| choice(task) == Some(("a", 32))));
    assert!(slow_compiler.iter().all(|task| task.tuning.trials[1].outcome.ms().is_some()));

    // While nothing waits, compiling is free.
    let mut bench = Simulated { compile_ms: 400.0, ..Simulated::default() };
    let mut beside_download = tasks(20);
    tune(&mut bench, &mut beside_download, 5000.0).unwrap();
    assert!(beside_download.iter().all(|task| choice(task) == Some(("c", 8))));

    // One run would take ten seconds.
    let mut bench = Simulated { slowness: 1e5, ..Simulated::default() };
    let mut slow_gpu = tasks(200);
    tune(&mut bench, &mut slow_gpu, f64::INFINITY).unwrap();
    assert!((1000.0..1100.0).contains(&bench.busy_ms()), "{}", bench.busy_ms());
    assert!(bench.log.iter().all(|entry| entry.2 < 100.0));
    assert_close(slow_gpu[0].tuning.trials[0].outcome.ms().unwrap(), 1e4, 500.0, "its time");
}

#[test]
fn one_candidate_is_timed_even_with_no_budget_left() {
    let mut bench = Simulated { compile_ms: 3000.0, wrong: "a", ..Simulated::default() };
    let mut tasks = tasks(2);
    tune(&mut bench, &mut tasks, 0.0).unwrap();
    assert_eq!([choice(&tasks[0]), choice(&tasks[1])], [Some(("b", 32)), None]);
}

#[test]
fn a_candidate_that_lost_the_device_is_not_tried_again() {
    let mut tasks = tasks(3);
    let mut bench = Simulated { loses_device: "c", ..Simulated::default() };
    assert_refused(tune(&mut bench, &mut tasks, 0.0), ErrorCode::DeviceLost, "lost");
    assert!(tasks.iter().all(|task| task.tuning.trials[2].outcome == Outcome::LostDevice));
    tune(&mut bench, &mut tasks, f64::INFINITY).unwrap();
    assert!(tasks.iter().all(|task| choice(task) == Some(("a", 8))));
    assert_eq!(bench.log.iter().filter(|entry| entry.1 == "c").count(), 1);
}
