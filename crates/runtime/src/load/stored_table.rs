//! A back end that leaves Gemma 4's per-layer embedding table in the model's file, and reads the rows that each batch
//! looks up. The table is up to half of such a file, and a token needs one row of it.
//!
//! The plan [receives](Op::Receive) those rows, so the back end that runs it needs to know nothing of this. But the host
//! must know each token before its batch starts, so a GPU cannot chain decode steps.

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    Result, Token,
    backend::{Backend, SamplingSupport},
    batch::Batch,
    ensure,
    kv_cache::CacheSlot,
    plan::{Op, Plan},
    sampling::Sample,
    try_filled,
    weights::{Weight, WeightId, ensure_finite},
};
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

/// Where a table's rows lie, one after another.
#[derive(Clone, Copy, Debug)]
pub struct TableLocation {
    pub shard: usize,
    pub offset: u64,
    pub row_bytes: usize,
    pub rows: usize,
}

/// The host's access to a table in a model's file, for as long as the model is loaded.
pub trait RowReader {
    /// Starts to read these rows. A read that has not finished is abandoned.
    fn start(&mut self, rows: Vec<Token>);

    /// The bytes of the rows, in the order given. If it is pending, the host polls the model again once they are there.
    fn poll(&mut self) -> Poll<Result<Vec<u8>>>;
}

pub type RowReaderFactory = Box<dyn Fn(TableLocation) -> Result<Box<dyn RowReader>>>;

/// Makes a plan receive the rows of `table`, as the batch's first input, in place of looking them up.
pub fn without_table(mut plan: Plan, table: Option<WeightId>) -> Plan {
    for op in &mut plan.ops {
        if let Op::Embed { table: id, out, .. } = *op
            && Some(id) == table
        {
            *op = Op::Receive { index: 0, out };
        }
    }
    plan.without_unused_weights()
}

pub struct StoredTable {
    /// It runs a plan [without the table](without_table).
    pub backend: Box<dyn Backend>,
    id: WeightId,
    table: Weight,
    reader: Box<dyn RowReader>,
    /// `[rows]`, taken during the load. Whatever happens to the file later, no other model's rows are used.
    checksums: Vec<u32>,
    /// The batch whose rows are being read.
    pending_batch: Option<Batch>,
}

impl StoredTable {
    pub fn new(
        backend: Box<dyn Backend>,
        id: WeightId,
        table: Weight,
        reader: Box<dyn RowReader>,
    ) -> Result<Self> {
        Ok(Self { backend, id, table, reader, checksums: try_filled(0, table.rows)?, pending_batch: None })
    }

    /// Checks and dequantises the rows that were read for a batch: `[rows, table.columns]`.
    fn decode(&self, batch: &Batch, bytes: &[u8]) -> Result<Vec<f32>> {
        let mut found = bytes.chunks(self.table.row_bytes()).map(checksum);
        ensure!(
            batch.rows.iter().all(|row| found.next() == Some(self.checksums[row.token as usize])),
            CorruptModel,
            "the model's file has changed since it was loaded; load it again"
        );
        let mut values = try_filled(0.0, batch.rows.len() * self.table.columns)?;
        self.table.kind.decode(bytes, &mut values);
        ensure_finite(values.iter().all(|value| value.is_finite()))
            .map_err(|error| error.within("the per-layer embedding table"))?;
        Ok(values)
    }
}

fn checksum(row: &[u8]) -> u32 {
    hash(row, 0) as u32
}

impl Backend for StoredTable {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        if weight != self.id {
            return self.backend.load(weight, first_row, bytes);
        }
        for (sum, row) in self.checksums[first_row..].iter_mut().zip(bytes.chunks(self.table.row_bytes())) {
            *sum = checksum(row);
        }
        Ok(())
    }

    fn submit(&mut self, batch: Batch) -> Result<()> {
        self.reader.start(batch.rows.iter().map(|row| row.token).collect());
        self.pending_batch = Some(batch);
        Ok(())
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if self.pending_batch.is_some() {
            let bytes = ready!(self.reader.poll());
            let mut batch = self.pending_batch.take().unwrap_or_default();
            batch.inputs = vec![self.decode(&batch, &bytes?)?];
            self.backend.submit(batch)?;
        }
        self.backend.poll(waker)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.backend.logits(output)
    }

    fn sampling_support(&self) -> SamplingSupport {
        self.backend.sampling_support().min(SamplingSupport::Tokens)
    }

    fn samples(&self) -> &[Sample] {
        self.backend.samples()
    }

    fn fetch_logits(&mut self) -> Result<()> {
        self.backend.fetch_logits()
    }

    fn cache_bytes(&self) -> u64 {
        self.backend.cache_bytes()
    }

    fn copy_out(&mut self, slots: &[CacheSlot]) -> Result<()> {
        self.pending_batch = None;
        self.backend.copy_out(slots)
    }

    fn copies(&mut self) -> Vec<Vec<u8>> {
        self.backend.copies()
    }

    fn copy_in(&mut self, slot: CacheSlot, bytes: &[u8]) -> Result<()> {
        self.pending_batch = None;
        self.backend.copy_in(slot, bytes)
    }
}
