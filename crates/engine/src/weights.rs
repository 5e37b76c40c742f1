//! The matrices and vectors that a plan uses, and where they lie in a file.

use alloc::{borrow::Cow, string::String, vec::Vec};

use crate::{Result, ensure, format::TensorType};

/// An index into [`Plan::weights`](crate::plan::Plan).
pub type WeightId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Weight {
    pub kind: TensorType,
    pub columns: usize,
    pub rows: usize,
    /// Matrices stay in their stored type. Vectors are small, so back ends widen them to f32.
    pub is_matrix: bool,
}

impl Weight {
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    pub fn bytes(&self) -> u64 {
        self.row_bytes() as u64 * self.rows as u64
    }

    pub fn loaded_bytes(&self) -> u64 {
        let kind = if self.is_matrix { self.kind } else { TensorType::F32 };
        kind.loaded_bytes(self.columns) as u64 * self.rows as u64
    }

    /// Widens a vector to f32.
    pub fn decode_vector(&self, bytes: &[u8], out: &mut [f32]) -> Result<()> {
        self.kind.decode(bytes, &mut out[..self.columns]);
        ensure_finite(out.iter().all(|value| value.is_finite()))
    }
}

/// The error for a tensor that a back end found not to be finite.
pub fn ensure_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, CorruptModel, "it holds values that are not finite; download the file again");
    Ok(())
}

/// Far above any real model's width or vocabulary, and low enough that a row's size fits 32 bits.
pub const MAX_SIDE: usize = 1 << 22;

/// A weight is some rows of a tensor, so that no back end needs to know which matrices a file has joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub tensor: String,
    pub shard: usize,
    pub offset: u64,
    /// The rows come in runs of this many, which start `run_step` rows apart.
    pub run_rows: usize,
    pub run_step: usize,
}

impl Source {
    /// The offset of a row in the shard, and how many rows are adjacent from there on.
    pub fn locate(&self, weight: &Weight, row: usize) -> (u64, usize) {
        let (run, within) = (row / self.run_rows, row % self.run_rows);
        let rows_before = run as u64 * self.run_step as u64 + within as u64;
        (self.offset + rows_before * weight.row_bytes() as u64, self.run_rows - within)
    }

    /// All of the weight, from shards that are in memory.
    pub fn read<'a>(&self, weight: &Weight, shards: &[&'a [u8]]) -> Cow<'a, [u8]> {
        let run = |row| {
            let (offset, rows) = self.locate(weight, row);
            &shards[self.shard][offset as usize..][..rows * weight.row_bytes()]
        };
        match (0..weight.rows).step_by(self.run_rows).map(run).collect::<Vec<_>>()[..] {
            [whole] => whole.into(),
            ref runs => runs.concat().into(),
        }
    }
}
