use std::cell::Cell;

use minnow_engine::Result;

use super::fail;

/// What a rendering may still spend. A unit pays for a byte of memory or for reading one. Nothing is
/// refunded, so the one number bounds both time and memory.
pub struct Budget(Cell<usize>);

impl Budget {
    /// The price of evaluating an expression, or of visiting an item.
    pub const STEP: usize = 16;

    pub fn new(units: usize) -> Self {
        Self(Cell::new(units))
    }

    /// Comes before the work that it pays for.
    pub fn spend(&self, count: usize, units_each: usize) -> Result<()> {
        let Some(left) = self.0.get().checked_sub(count.saturating_mul(units_each)) else {
            return fail(&["it ran for too long or used too much memory; pass another as chatTemplate"]);
        };
        self.0.set(left);
        Ok(())
    }

    pub fn step(&self) -> Result<()> {
        self.spend(1, Self::STEP)
    }

    pub fn read(&self, text: &str) -> Result<()> {
        self.spend(text.len(), 1)
    }
}
