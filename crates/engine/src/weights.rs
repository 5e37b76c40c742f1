//! The matrices and vectors that a plan uses, and where they lie in a file.

use alloc::{borrow::Cow, string::String, vec::Vec};

use crate::{Result, ensure, format::TensorType};

/// An index into [`Plan::weights`](crate::plan::Plan).
pub type WeightId = usize;

/// Weights are streamed to a back end in pieces that start at a multiple of this many rows.
pub const LOAD_ROW_MULTIPLE: usize = 16;

/// The type and shape of a `[rows, columns]` weight. A vector has one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Weight {
    pub kind: TensorType,
    pub columns: usize,
    pub rows: usize,
    /// Matrices stay in their stored type. Vectors are small, so back ends convert them to f32.
    pub is_matrix: bool,
}

impl Weight {
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    pub fn bytes(&self) -> u64 {
        self.row_bytes() as u64 * self.rows as u64
    }

    /// The most memory that the weight takes once a back end has repacked it, apart from padding.
    pub fn loaded_bytes(&self) -> u64 {
        let kind = if self.is_matrix { self.kind } else { TensorType::F32 };
        kind.loaded_bytes(self.columns) as u64 * self.rows as u64
    }

    /// Dequantises a vector to f32, and checks that it is finite.
    pub fn decode_vector(&self, bytes: &[u8], out: &mut [f32]) -> Result<()> {
        self.kind.decode(bytes, &mut out[..self.columns]);
        ensure_finite(out.iter().all(|value| value.is_finite()))
    }
}

/// Fails with the error for a tensor that holds a NaN or an infinity, unless `is_finite`.
pub fn ensure_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, CorruptModel, "it holds values that are not finite; download the file again");
    Ok(())
}

/// The limit on a weight's rows or columns. It is far above any real hidden size or vocabulary, and low
/// enough that a row's size fits 32 bits.
pub const MAX_DIMENSION: usize = 1 << 22;

/// Where a weight's rows are in a GGUF file. A weight may be a slice of a tensor, so that no back end needs
/// to know which matrices a file has fused (such as Q, K and V).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightSource {
    pub tensor: String,
    pub shard: usize,
    pub offset: u64,
    /// The rows come in contiguous runs of this many, which start `run_stride` rows apart.
    pub run_rows: usize,
    pub run_stride: usize,
}

impl WeightSource {
    /// The offset of a row in the shard, and how many rows are adjacent from there on.
    pub fn locate(&self, weight: &Weight, row: usize) -> (u64, usize) {
        let run = row / self.run_rows;
        let within = row % self.run_rows;
        let rows_before = run as u64 * self.run_stride as u64 + within as u64;
        (self.offset + rows_before * weight.row_bytes() as u64, self.run_rows - within)
    }

    /// Reads the whole weight from shards that are in memory.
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
