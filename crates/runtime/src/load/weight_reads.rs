//! The ranges of a file that a load asks the host for: a header, and then each weight, about 1 MiB at a time.

use minnow_engine::{
    Result, error,
    gguf::HeaderReader,
    weights::{LOAD_ROW_MULTIPLE, Weight, WeightId, WeightSource},
};

/// Small enough to stay in the processor's cache between the read and the repacking.
const WINDOW_BYTES: usize = 1 << 20;

/// A byte range that the host must read. Adapters' files are numbered after the model's shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    pub shard: usize,
    pub offset: u64,
    pub bytes: usize,
}

impl ReadRequest {
    pub(super) fn of_header(shard: usize, reader: &HeaderReader) -> Self {
        let range = reader.wanted();
        Self { shard, offset: range.start, bytes: (range.end - range.start) as usize }
    }

    /// Returns the request, if the host has read all that it asked for.
    pub(super) fn ensure_answered(wanted: Option<Self>, bytes: &[u8]) -> Result<Self> {
        wanted
            .filter(|read| read.bytes == bytes.len())
            .ok_or_else(|| error!(CorruptModel, "the file changed while it was being read; load it again"))
    }
}

pub struct WeightReads {
    /// The weights that have rows, in the order that they are loaded.
    weights: Vec<(WeightId, Weight, WeightSource)>,
    /// The position of the next read: an index into `weights`, and a row of that weight.
    next: usize,
    row: usize,
}

impl WeightReads {
    pub fn new(weights: &[Weight], sources: Vec<WeightSource>) -> Self {
        let weights = sources.into_iter().enumerate().map(|(id, source)| (id, weights[id], source));
        Self { weights: weights.filter(|(_, weight, _)| weight.rows > 0).collect(), next: 0, row: 0 }
    }

    pub fn wanted(&self) -> Option<ReadRequest> {
        let (_, weight, source) = self.weights.get(self.next)?;
        let window_rows = (WINDOW_BYTES / weight.row_bytes() / LOAD_ROW_MULTIPLE).max(1) * LOAD_ROW_MULTIPLE;
        let (offset, contiguous_rows) = source.locate(weight, self.row);
        Some(ReadRequest {
            shard: source.shard,
            offset,
            bytes: window_rows.min(contiguous_rows) * weight.row_bytes(),
        })
    }

    /// Calls `load` with the weight and the first row that `bytes` hold, and moves past them.
    pub fn feed(&mut self, bytes: &[u8], load: impl FnOnce(WeightId, usize) -> Result<()>) -> Result<()> {
        let (id, weight, source) = &self.weights[self.next];
        load(*id, self.row).map_err(|cause| cause.within(&format!("tensor {}", source.tensor)))?;
        self.row += bytes.len() / weight.row_bytes();
        if self.row == weight.rows {
            self.next += 1;
            self.row = 0;
        }
        Ok(())
    }

    pub fn restart(&mut self) {
        (self.next, self.row) = (0, 0);
    }
}
