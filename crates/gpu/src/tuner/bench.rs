//! Runs the tuner's trials on a real device.

use std::{
    future::poll_fn,
    task::{Poll, Waker},
};

use minnow_engine::{Result, error, tuning::Trial};

use super::search::Bench;
use crate::{
    Device,
    buffers::Buffers,
    candidates::{Candidate, Problem},
    cases::{Case, Check},
    kernels::Program,
    readback::{ALL_ERRORS, poll_errors, with_error_scopes},
    runner::Runner,
    timer::{Clock, Elapsed, Timer},
};

/// What a problem's trials share.
struct Station {
    problem: Problem,
    check: Option<Check>,
    timed: Case,
    /// Which of the bench's `buffers` its trials use.
    buffer_set: usize,
}

pub struct DeviceBench {
    device: Device,
    clock: Clock,
    clock_resolution: f64,
    timer: Timer,
    stations: Vec<Station>,
    /// Those of earlier trials, which later ones reuse.
    buffers: Vec<Buffers>,
}

/// The step between two readings of a clock that a browser may have coarsened.
fn resolution_of(clock: Clock) -> f64 {
    let next_tick = |after: f64| (0..1_000_000).map(|_| clock()).find(|&now| now > after);
    next_tick(clock()).and_then(|tick| Some(next_tick(tick)? - tick)).unwrap_or(100.0)
}

impl DeviceBench {
    pub fn new(device: &Device, clock: Clock, problems: &[Problem]) -> Self {
        // The kernels of one matrix share a set, so that tuning holds each matrix once.
        let is_same_matrix = |one: &Problem, other: &Problem| matches!((one, other), (Problem::MatMul(_, one), Problem::MatMul(_, other)) if one == other);
        let station = |(index, &problem)| Station {
            problem,
            check: None,
            timed: Case::for_timing(problem),
            buffer_set: problems.iter().position(|other| is_same_matrix(&problem, other)).unwrap_or(index),
        };
        Self {
            device: device.clone(),
            clock,
            clock_resolution: resolution_of(clock),
            timer: Timer::new(device, clock),
            stations: problems.iter().enumerate().map(station).collect(),
            buffers: problems.iter().map(|_| Buffers::default()).collect(),
        }
    }

    fn candidate(&self, task: usize, trial: &Trial) -> Result<Candidate> {
        let candidates = self.stations[task].problem.candidates(self.device.features);
        let found = candidates.into_iter().find(|candidate| candidate.to_string() == trial.candidate);
        found.ok_or_else(|| error!(Internal, "no candidate is named {}", trial.candidate))
    }

    fn program(&self, task: usize, trial: &Trial) -> Result<Program> {
        self.stations[task].timed.program(&self.device.target(), self.candidate(task, trial)?, trial.lanes)
    }
}

impl Bench for DeviceBench {
    fn now(&self) -> f64 {
        (self.clock)()
    }

    fn clock_resolution(&self) -> f64 {
        self.clock_resolution
    }

    fn start_compiling(&mut self, task: usize, trial: &Trial) {
        if let Ok(program) = self.program(task, trial) {
            self.device.start_compiling(self.stations[task].timed.kernels(&program));
        }
    }

    fn poll_compiled(&mut self, task: usize, trial: &Trial, waker: &Waker) -> Poll<Result<()>> {
        self.device.poll_compiled(self.stations[task].timed.kernels(&self.program(task, trial)?), waker)
    }

    async fn check(&mut self, task: usize, trial: &Trial) -> Result<bool> {
        let candidate = self.candidate(task, trial)?;
        let station = &mut self.stations[task];
        let check = station.check.get_or_insert_with(|| Check::new(station.problem));
        let gpu = check.start(&self.device, candidate, trial.lanes)?;
        check.passes(gpu, candidate).await
    }

    async fn time(&mut self, task: usize, trial: &Trial, amount: f64) -> Result<(Elapsed, f64)> {
        let program = self.program(task, trial)?;
        let station = &self.stations[task];
        let buffers = std::mem::take(&mut self.buffers[station.buffer_set]);
        let (runner, mut errors) = with_error_scopes(&self.device.handles.device, &ALL_ERRORS, || {
            let mut runner = Runner::new(&self.device, program, buffers);
            for batch in &station.timed.batches {
                let encoded = runner.program.inputs.encode(batch, 0)?;
                runner.reserve(batch, &encoded)?;
                runner.update_buffers();
                runner.write(&encoded);
            }
            Result::Ok(runner)
        });
        let mut runner = runner?;
        poll_fn(|context| poll_errors(&mut errors, context.waker())).await?;

        let mut steps = runner.steps();
        steps.retain(|&(index, _)| runner.program.dispatches[index].kernel.problem.is_some());
        let runs = amount / station.timed.share;
        let runs = if runs >= 1.0 {
            steps = steps.repeat(runs.round() as usize);
            runs.round()
        } else {
            // Part of a run is part of each grid's longest side. The dispatch with the most work gives the share.
            let mut share = (0.0, 1.0);
            for (index, grid) in &mut steps {
                let Some(side) = grid.iter_mut().max() else { continue };
                let kept = (f64::from(*side) * runs).ceil();
                let work = runner.program.dispatches[*index].multiply_adds(&runner.batch_sizes);
                if work > share.0 {
                    share = (work, kept / f64::from(*side));
                }
                *side = kept as u32;
            }
            share.1
        };
        let elapsed = self.timer.time(true, |encoder, writes| runner.encode(encoder, &steps, writes)).await?;
        self.buffers[station.buffer_set] = runner.buffers;
        Ok((elapsed, runs * station.timed.share))
    }

    async fn time_readback(&mut self) -> Result<f64> {
        Ok(self.timer.time(false, |_, _| Ok(())).await?.wall_ms)
    }
}
