//! The seam between deciding what to compute and computing it.

use alloc::vec::Vec;
use core::task::Poll;

use crate::{
    Result, Token,
    pages::{PAGE_TOKENS, PageId},
    weights::WeightId,
};

/// Weights arrive in pieces that start at a multiple of this many rows.
pub const LOAD_ROWS: usize = 16;

/// One token at one position of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub token: Token,
    pub position: u32,
    /// An index into [`Batch::page_tables`].
    pub sequence: usize,
    pub wants_logits: bool,
}

/// Rows from any number of sequences. Prefill, decode and a mix of the two are all batches.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// A sequence's rows are adjacent and in order.
    pub rows: Vec<Row>,
    /// For each sequence, the pages that hold its positions up to its last row.
    pub page_tables: Vec<Vec<PageId>>,
}

impl Batch {
    /// Adds `tokens` from `position` on. The last `outputs` of them get logits.
    pub fn push(&mut self, tokens: &[Token], position: usize, pages: &[PageId], outputs: usize) {
        let sequence = self.page_tables.len();
        self.page_tables.push(pages[..(position + tokens.len()).div_ceil(PAGE_TOKENS)].to_vec());
        self.rows.extend(tokens.iter().enumerate().map(|(index, &token)| Row {
            token,
            position: (position + index) as u32,
            sequence,
            wants_logits: index + outputs >= tokens.len(),
        }));
    }

    /// The page and the slot in it where a sequence keeps `position`.
    pub fn locate(&self, sequence: usize, position: usize) -> (usize, usize) {
        (self.page_tables[sequence][position / PAGE_TOKENS] as usize, position % PAGE_TOKENS)
    }

    /// How many pages a back end needs to have for this batch.
    pub fn pages_spanned(&self) -> usize {
        self.page_tables.iter().flatten().max().map_or(0, |&last| last as usize + 1)
    }
}

/// Runs a [`Plan`](crate::plan::Plan). It owns the weights and the bytes of the cache.
pub trait Backend {
    /// Takes whole rows of a weight, as they are in the file. `first_row` is a multiple of [`LOAD_ROWS`].
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()>;

    /// Starts a batch, abandoning any that has not finished.
    fn submit(&mut self, batch: Batch) -> Result<()>;

    /// Advances the batch by a short piece of work.
    fn poll(&mut self) -> Poll<Result<()>>;

    /// The logits of the finished batch's `output`th row that wanted them.
    fn logits(&mut self, output: usize) -> &mut [f32];

    /// The bytes allocated for the cache so far.
    fn cache_bytes(&self) -> u64;

    /// Runs a batch to its end, for callers that may block.
    fn run(&mut self, batch: Batch) -> Result<()> {
        self.submit(batch)?;
        loop {
            if let Poll::Ready(result) = self.poll() {
                return result;
            }
        }
    }
}
