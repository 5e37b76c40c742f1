//! What the GPU's tuner takes and finds. The runtime stores it, and in a browser it crosses from one wasm module to
//! another.

use alloc::{string::String, vec::Vec};
use core::task::{Poll, Waker};

use crate::{Result, plan::Plan};

/// A later candidate must take less than this share of an earlier one's time, so that noise decides nothing.
const CLEARLY_FASTER: f64 = 0.97;

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Outcome {
    /// It gave the right answer, and takes this many milliseconds.
    Timed(f64),
    /// The budget did not reach it.
    Skipped,
    Wrong,
    /// The device would not compile or run it.
    Refused,
    LostDevice,
}

impl Outcome {
    pub fn ms(self) -> Option<f64> {
        if let Self::Timed(ms) = self { Some(ms) } else { None }
    }

    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::Timed(_) | Self::Skipped)
    }
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Trial {
    pub candidate: String,
    /// For a matvec, the threads that share a row. Otherwise 0.
    pub lanes: usize,
    pub outcome: Outcome,
}

/// The trials of one kernel at one shape.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct KernelTuning {
    pub kernel: String,
    pub shape: String,
    pub trials: Vec<Trial>,
    /// False if a lost device cut its tuning short.
    pub is_finished: bool,
}

impl KernelTuning {
    /// The fastest of the trials that are `allowed`, if any was timed.
    pub fn fastest(&self, allowed: impl Fn(&Trial) -> bool) -> Option<&Trial> {
        let timed = self.trials.iter().filter(|trial| allowed(trial));
        let timed = timed.filter_map(|trial| Some((trial, trial.outcome.ms()?)));
        timed
            .reduce(|best, next| if next.1 < CLEARLY_FASTER * best.1 { next } else { best })
            .map(|best| best.0)
    }

    pub fn best_ms(&self) -> Option<f64> {
        self.fastest(|_| true)?.outcome.ms()
    }
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct TuningJob {
    pub plan: Plan,
    /// What earlier loads found on this device.
    pub kernels: Vec<KernelTuning>,
    pub readback_ms: f64,
    pub budget_ms: f64,
}

/// The milliseconds for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Speed {
    pub decode_ms: f64,
    pub prefill_ms: Option<f64>,
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct GpuTuning {
    /// The job's, and any new ones.
    pub kernels: Vec<KernelTuning>,
    /// The index of each that the plan uses, with the index of the trial that it runs.
    pub chosen: Vec<(usize, Option<usize>)>,
    /// How long the host waits for the result of a submission with no work.
    pub readback_ms: f64,
    /// Estimated from the kernels' times, without readbacks. `None` if no kernel worked.
    pub speed: Option<Speed>,
    /// How long tuning took. `None` if there was nothing new to tune.
    pub tuning_ms: Option<f64>,
    pub is_device_lost: bool,
}

/// A [`TuningJob`] in progress.
pub trait GpuTuner {
    /// Says that a load now waits for it, so that the budget starts to count the time on the clock.
    fn hurry(&mut self);
    fn poll(&mut self, waker: &Waker) -> Poll<Result<GpuTuning>>;
}
