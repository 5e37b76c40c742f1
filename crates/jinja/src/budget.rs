//! The limit on a rendering's time and memory.

use std::cell::Cell;

use crate::{Error, ErrorKind, Result};

/// The units that a rendering may still spend. One unit pays for allocating a byte or for reading one.
/// Nothing is refunded, so this one number bounds both time and memory.
pub struct Budget(Cell<usize>);

impl Budget {
    /// The cost of evaluating an expression, or of visiting an item.
    pub const STEP: usize = 16;

    pub fn new(units: usize) -> Self {
        Self(Cell::new(units))
    }

    /// Charges `count * units_each`. Call it before the work that it pays for.
    pub fn spend(&self, count: usize, units_each: usize) -> Result<()> {
        let Some(left) = self.0.get().checked_sub(count.saturating_mul(units_each)) else {
            return Err(Error::new(ErrorKind::BudgetExceeded));
        };
        self.0.set(left);
        Ok(())
    }

    pub fn step(&self) -> Result<()> {
        self.spend(1, Self::STEP)
    }

    /// Charges for one pass over `text`.
    pub fn scan(&self, text: &str) -> Result<()> {
        self.spend(text.len(), 1)
    }
}
