//! Runs the stages of an image or audio encoder, each a plan on a back end of its own.
//!
//! A plan has one number of rows, so a stage ends wherever that changes. The caller rearranges one stage's output
//! into the next one's input.

use alloc::{boxed::Box, vec, vec::Vec};
use core::task::{Poll, Waker, ready};

use crate::{
    Result,
    backend::{Backend, Capacity},
    batch::Batch,
    kv_cache::{KvCacheSize, PAGE_TOKENS},
    plan::Plan,
    weights::WeightId,
};

/// Makes a back end that has no weights yet.
pub type BackendFactory<'a> = &'a dyn Fn(Plan, Capacity) -> Result<Box<dyn Backend>>;

/// A stage's plan, and the most rows that it takes.
pub struct StagePlan {
    pub plan: Plan,
    pub rows: usize,
}

struct Stage {
    backend: Box<dyn Backend>,
    uses_weight: Vec<bool>,
}

/// What a stage has computed.
pub struct StageOutput {
    pub stage: usize,
    /// `[rows, width]`.
    pub values: Vec<f32>,
}

pub struct Stages {
    stages: Vec<Stage>,
    /// The stage that is running, and its rows.
    running: Option<(usize, usize)>,
}

impl Stages {
    pub fn new(plans: Vec<StagePlan>, make: BackendFactory) -> Result<Self> {
        let mut stages = Vec::new();
        for StagePlan { plan, rows } in plans {
            let cache = KvCacheSize { pages: rows.div_ceil(PAGE_TOKENS), ..KvCacheSize::default() };
            let uses_weight = plan.weights.iter().map(|weight| weight.rows > 0).collect();
            let backend = make(plan, Capacity { rows, outputs: rows, cache, samples: false })?;
            stages.push(Stage { backend, uses_weight });
        }
        Ok(Self { stages, running: None })
    }

    pub fn uses_weight(&self, id: WeightId) -> bool {
        self.stages.iter().any(|stage| stage.uses_weight[id])
    }

    /// As [`Backend::load`], for the stages that use the weight.
    pub fn load(&mut self, id: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let mut users = self.stages.iter_mut().filter(|stage| stage.uses_weight[id]);
        users.try_for_each(|stage| stage.backend.load(id, first_row, bytes))
    }

    /// A batch of one sequence, with an output for every row.
    pub fn batch(rows: usize, inputs: Vec<Vec<f32>>) -> Batch {
        Batch { inputs, ..Batch::single_sequence(&vec![0; rows], 0, rows, KvCacheSize::default()) }
    }

    /// Starts a stage on a [`batch`](Self::batch), and abandons any other.
    pub fn submit(&mut self, stage: usize, batch: Batch) -> Result<()> {
        self.running = None;
        let rows = batch.rows.len();
        self.stages[stage].backend.submit(batch)?;
        self.running = Some((stage, rows));
        Ok(())
    }

    /// Does a short piece of work, and is ready once the stage has finished. With none running, it is ready when the
    /// back ends can take more weights.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Option<StageOutput>>> {
        let Some((stage, rows)) = self.running else {
            for stage in &mut self.stages {
                ready!(stage.backend.poll(waker))?;
            }
            return Poll::Ready(Ok(None));
        };
        let backend = &mut self.stages[stage].backend;
        let outcome = ready!(backend.poll(waker));
        self.running = None;
        outcome?;
        let mut values = Vec::with_capacity(rows * backend.logits(0).len());
        (0..rows).for_each(|row| values.extend_from_slice(backend.logits(row)));
        Poll::Ready(Ok(Some(StageOutput { stage, values })))
    }
}
