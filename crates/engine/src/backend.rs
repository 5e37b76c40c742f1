//! The seam between deciding what to compute and computing it.

use alloc::vec::Vec;
use core::{
    any::Any,
    task::{Poll, Waker},
};

use crate::{
    Result, Token,
    generation::Choice,
    pages::{PAGE_TOKENS, PageId},
    plan::Plan,
    weights::WeightId,
};

/// Weights arrive in pieces that start at a multiple of this many rows.
pub const LOAD_ROWS: usize = 16;

/// One token at one position of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Row {
    pub token: Token,
    pub position: u32,
    /// An index into [`Batch::page_tables`].
    pub sequence: usize,
    pub wants_logits: bool,
}

/// Rows from any number of sequences. Prefill, decode and a mix of the two are all batches.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Batch {
    /// A sequence's rows are adjacent and in order.
    pub rows: Vec<Row>,
    /// For each sequence, the pages that hold its positions up to its last row.
    pub page_tables: Vec<Vec<PageId>>,
    /// The rows of each [`Op::Receive`](crate::plan::Op::Receive).
    pub inputs: Vec<Vec<f32>>,
    /// Empty, or one for each output: the back end then gives tokens in place of logits.
    pub choices: Vec<Choice>,
    /// Each row's `token` is then the number of an output of the batch before, which may still be running.
    pub is_chained: bool,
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

/// The largest batches, for a back end that allocates everything at load.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Capacity {
    pub rows: usize,
    /// Rows that want logits, and also sequences.
    pub outputs: usize,
    /// The pages of the cache.
    pub pages: usize,
    /// Whether batches may bring [`Batch::choices`].
    pub chooses: bool,
}

/// What a GPU is asked to run.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct GpuJob {
    pub plan: Plan,
    pub capacity: Capacity,
    /// A small plan with the same shaders, which must first match the reference on random weights.
    pub check: Option<Plan>,
    /// Whether to do without optional features.
    pub is_baseline: bool,
}

/// The most batches that a chain may have unfinished.
pub const MAX_CHAIN: usize = 32;

/// How much of sampling a back end can do. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Selection {
    Logits,
    /// It takes [`Batch::choices`].
    Tokens,
    /// It takes [`Batch::is_chained`].
    Chains,
}

/// Runs a [`Plan`]. It owns the weights and the bytes of the cache.
pub trait Backend: Any {
    /// Takes whole rows of a weight, as they are in the file. `first_row` is a multiple of [`LOAD_ROWS`].
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()>;

    /// Starts a batch. Unless it is chained, any that have not finished are abandoned.
    fn submit(&mut self, batch: Batch) -> Result<()>;

    /// Advances the oldest batch by a short piece of work. With no batch, it is ready when the back end can
    /// take more weights. If it is pending, `waker` is woken when another call is worthwhile.
    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>>;

    /// The logits of the finished batch's `output`th row that wanted them.
    fn logits(&mut self, output: usize) -> &mut [f32];

    fn selection(&self) -> Selection {
        Selection::Logits
    }

    /// What the finished batch's choices gave: tokens, [`Choice::NOT_FINITE`] or [`Choice::NO_CANDIDATE`].
    fn chosen(&self) -> &[Token] {
        &[]
    }

    /// The bytes allocated for the cache so far.
    fn cache_bytes(&self) -> u64;

    /// Runs a batch to its end, for callers that may block.
    fn run(&mut self, batch: Batch) -> Result<()> {
        self.submit(batch)?;
        block_on(|waker| self.poll(waker))
    }
}

/// Polls until there is a result. Outside a browser, each poll works or waits, so this does not spin.
pub fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    loop {
        if let Poll::Ready(result) = poll(Waker::noop()) {
            return result;
        }
    }
}
