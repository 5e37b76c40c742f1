//! Writes rows that are already on a grid, and keeps them on it where a type can.

use minnow_engine::{
    Result,
    format::{PART, TensorType},
};

use crate::{convert::checkpoint::Row, quantize::Grid};

pub struct Encoder {
    kind: TensorType,
    grid: Option<Grid>,
    decoded: Vec<f32>,
    pub bytes: Vec<u8>,
}

/// Sums of squares: of what writing changed, and of the weights.
#[derive(Clone, Copy, Default)]
pub struct Fit {
    pub error: f64,
    pub energy: f64,
}

impl Encoder {
    /// The types that may hold `scale × whole number` exactly, smallest first.
    pub const EXACT_TYPES: [TensorType; 3] = [TensorType::Q4_0, TensorType::Q5_0, TensorType::Q8_0];

    /// `is_packed` says whether rows will have steps.
    pub fn new(kind: TensorType, is_packed: bool) -> Self {
        let grid = (is_packed && Self::EXACT_TYPES.contains(&kind)).then(|| Grid::of(kind)).flatten();
        Self { kind, grid, decoded: Vec::new(), bytes: Vec::new() }
    }

    /// Puts the row in `bytes`. A block that is not on the type's grid is rounded as usual.
    pub fn encode(&mut self, row: &Row) -> Result<()> {
        self.bytes.clear();
        let Some(grid) = &self.grid else { return self.kind.encode(&row.values, &mut self.bytes) };
        for (values, steps) in row.values.chunks(PART).zip(row.steps.chunks(PART)) {
            if !grid.pack_on_step(values, steps[0], &mut self.bytes) {
                self.kind.encode(values, &mut self.bytes)?;
            }
        }
        Ok(())
    }

    /// Whether every block is on the type's grid.
    pub fn holds(&mut self, row: &Row) -> bool {
        self.bytes.clear();
        let mut blocks = row.values.chunks(PART).zip(row.steps.chunks(PART));
        let Some(grid) = &self.grid else { return false };
        blocks.all(|(values, steps)| grid.pack_on_step(values, steps[0], &mut self.bytes))
    }

    /// Compares a row with what the engine would read back.
    pub fn measure(&mut self, row: &Row, fit: &mut Fit) -> Result<()> {
        self.encode(row)?;
        self.decoded.resize(row.values.len(), 0.0);
        self.kind.decode(&self.bytes, &mut self.decoded);
        for (&value, &decoded) in row.values.iter().zip(&self.decoded) {
            fit.error += f64::from(decoded - value).powi(2);
            fit.energy += f64::from(value).powi(2);
        }
        Ok(())
    }
}
