//! Encodes rows in a GGUF type. Rows that are already quantized keep their scales and codes where the type can hold
//! them, so that the conversion is lossless.

use minnow_engine::{
    Result,
    format::{SUB_BLOCK, TensorType},
};

use crate::{common::quant_types::grid::Grid, convert::checkpoint::Row};

pub struct RowEncoder {
    kind: TensorType,
    grid: Option<Grid>,
    decoded: Vec<f32>,
    pub bytes: Vec<u8>,
}

/// Sums of squares: of the error that encoding added, and of the weights.
#[derive(Clone, Copy, Default)]
pub struct RoundTripError {
    pub error: f64,
    pub magnitude: f64,
}

impl RowEncoder {
    /// The types that may hold `scale × whole number` exactly, smallest first.
    pub const LOSSLESS_TYPES: [TensorType; 3] = [TensorType::Q4_0, TensorType::Q5_0, TensorType::Q8_0];

    /// `is_quantized` says whether rows will come with their scales.
    pub fn new(kind: TensorType, is_quantized: bool) -> Self {
        let grid = (is_quantized && Self::LOSSLESS_TYPES.contains(&kind)).then(|| Grid::of(kind)).flatten();
        Self { kind, grid, decoded: Vec::new(), bytes: Vec::new() }
    }

    /// Puts the row in `bytes`. A block that is not on the type's grid is rounded as usual.
    pub fn encode(&mut self, row: &Row) -> Result<()> {
        self.bytes.clear();
        let Some(grid) = &self.grid else { return self.kind.encode(&row.values, &mut self.bytes) };
        for (values, steps) in row.values.chunks(SUB_BLOCK).zip(row.steps.chunks(SUB_BLOCK)) {
            if !grid.pack_on_step(values, steps[0], &mut self.bytes) {
                self.kind.encode(values, &mut self.bytes)?;
            }
        }
        Ok(())
    }

    /// Whether every block is on the type's grid.
    pub fn is_lossless(&mut self, row: &Row) -> bool {
        self.bytes.clear();
        let mut blocks = row.values.chunks(SUB_BLOCK).zip(row.steps.chunks(SUB_BLOCK));
        let Some(grid) = &self.grid else { return false };
        blocks.all(|(values, steps)| grid.pack_on_step(values, steps[0], &mut self.bytes))
    }

    /// Compares a row with what the engine would read back.
    pub fn measure(&mut self, row: &Row, round_trip: &mut RoundTripError) -> Result<()> {
        self.encode(row)?;
        self.decoded.resize(row.values.len(), 0.0);
        self.kind.decode(&self.bytes, &mut self.decoded);
        for (&value, &decoded) in row.values.iter().zip(&self.decoded) {
            round_trip.error += f64::from(decoded - value).powi(2);
            round_trip.magnitude += f64::from(value).powi(2);
        }
        Ok(())
    }
}
