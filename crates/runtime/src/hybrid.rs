//! Runs a model's first layers on one back end, and the rest on another.
//!
//! The GPU has the last, so that the residual stream is only ever uploaded and tokens are chosen where the logits are.

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    Result, Token,
    backend::{Backend, Batch, Selection, ensure_whole_copy},
    pages::Slot,
    plan::Plan,
    weights::WeightId,
};

pub struct Side {
    backend: Box<dyn Backend>,
    /// For each weight. Both sides need tied embeddings.
    uses: Vec<bool>,
}

impl Side {
    pub fn new(plan: Plan, make: impl FnOnce(Plan) -> Result<Box<dyn Backend>>) -> Result<Self> {
        Ok(Self { uses: plan.weights.iter().map(|weight| weight.rows > 0).collect(), backend: make(plan)? })
    }
}

pub struct Hybrid {
    front: Side,
    back: Side,
    /// What the back will get, once the front has finished it.
    waiting: Option<Batch>,
}

impl Hybrid {
    pub fn new(front: Side, back: Side) -> Self {
        Self { front, back, waiting: None }
    }
}

impl Backend for Hybrid {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let mut users = [&mut self.front, &mut self.back].into_iter().filter(|side| side.uses[weight]);
        users.try_for_each(|side| side.backend.load(weight, first_row, bytes))
    }

    fn submit(&mut self, mut batch: Batch) -> Result<()> {
        self.waiting = Some(batch.clone());
        batch.choices.clear();
        self.front.backend.submit(batch)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if self.waiting.is_some() {
            ready!(self.front.backend.poll(waker))?;
        }
        if let Some(mut batch) = self.waiting.take() {
            batch.inputs = self.front.backend.handover();
            self.back.backend.submit(batch)?;
        }
        self.back.backend.poll(waker)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.back.backend.logits(output)
    }

    fn selection(&self) -> Selection {
        self.back.backend.selection()
    }

    fn chosen(&self) -> &[Token] {
        self.back.backend.chosen()
    }

    fn copy_out(&mut self, slots: &[Slot]) -> Result<()> {
        self.waiting = None;
        self.front.backend.copy_out(slots)?;
        self.back.backend.copy_out(slots)
    }

    /// The size of the front's part, and then both parts.
    fn copies(&mut self) -> Vec<Vec<u8>> {
        let join = |(front, back): (Vec<u8>, Vec<u8>)| {
            [&(front.len() as u32).to_le_bytes()[..], &front, &back].concat()
        };
        self.front.backend.copies().into_iter().zip(self.back.backend.copies()).map(join).collect()
    }

    fn copy_in(&mut self, slot: Slot, bytes: &[u8]) -> Result<()> {
        self.waiting = None;
        let parts = bytes
            .split_first_chunk()
            .and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
        let Some((front, back)) = parts else { return ensure_whole_copy(false) };
        self.front.backend.copy_in(slot, front)?;
        self.back.backend.copy_in(slot, back)
    }

    fn cache_bytes(&self) -> u64 {
        self.front.backend.cache_bytes() + self.back.backend.cache_bytes()
    }
}
