//! The GGUF container: versions 2 and 3, little-endian, whole or split. whisper.cpp's older files are read into the
//! same [`Header`].

mod ggml;
mod metadata;
mod reader;
mod split;
mod whisper;
mod writer;

use alloc::{string::String, vec::Vec};

pub use metadata::{Array, Metadata, Value, ValueType};
pub use reader::{HeaderReader, MAX_HEADER_BYTES, MAX_TENSORS, read_header};
pub use split::{merge_shards, shard_names};
pub use whisper::{WhisperDimensions, WhisperStack};
pub use writer::{ALIGNMENT, write_header};

use crate::{Result, ensure, error, format::TensorType};

/// Everything in a file but its weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub name: String,
    /// In GGUF's order, innermost first: a matrix is `[columns, rows]`.
    pub shape: Vec<u64>,
    pub kind: TensorType,
    pub shard: usize,
    /// From the start of the shard.
    pub offset: u64,
    pub bytes: u64,
}

impl TensorInfo {
    /// A tensor with a checked shape, not yet placed in a file.
    pub fn new(name: String, shape: Vec<u64>, kind: TensorType) -> Result<Self> {
        let (per_block, block_bytes) = kind.block();
        let columns = shape.first().copied().unwrap_or(1);
        ensure!(!shape.contains(&0), CorruptModel, "tensor {name} is empty: its shape is {shape:?}");
        ensure!(
            columns.is_multiple_of(per_block as u64),
            CorruptModel,
            "tensor {name} has rows of {columns}, but {} needs a multiple of {per_block}",
            kind.name()
        );
        let bytes = shape
            .iter()
            .try_fold(1u64, |count, &size| count.checked_mul(size))
            .and_then(|count| (count / per_block as u64).checked_mul(block_bytes as u64))
            .ok_or_else(|| error!(CorruptModel, "tensor {name} has the impossible shape {shape:?}"))?;
        Ok(Self { name, shape, kind, shard: 0, offset: 0, bytes })
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }
}

impl Header {
    pub fn parameters(&self) -> u64 {
        self.tensors.iter().map(TensorInfo::elements).sum()
    }
}
