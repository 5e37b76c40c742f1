//! The seam between deciding what to compute and computing it.

use alloc::vec::Vec;
use core::{
    any::Any,
    ops::Range,
    task::{Poll, Waker},
};

use crate::{
    Result, Token,
    adapter::AdapterId,
    bail, ensure,
    generation::Choice,
    pages::{CacheSize, PAGE_TOKENS, PageId, Slot},
    plan::Plan,
    spec::Reach,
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
    /// An index into [`Batch::sequences`].
    pub sequence: usize,
    pub wants_logits: bool,
}

/// Where a sequence keeps what its later rows need.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Places {
    /// The pages that hold its positions up to `end`.
    pub pages: Vec<PageId>,
    /// The same for layers with a window, which have pages of their own. An entry that no row of the batch can
    /// see may name any page.
    pub window_pages: Vec<PageId>,
    /// The state that its first row continues. With none it starts from zeros.
    pub state_before: Option<PageId>,
    /// Where the state after its last row goes. It may be the same one.
    pub state_after: PageId,
    /// The position after its last row.
    pub end: usize,
    pub adapter: AdapterId,
}

impl Places {
    pub fn table(&self, reach: Reach) -> &[PageId] {
        if reach.window().is_some() { &self.window_pages } else { &self.pages }
    }
}

/// Rows from any number of sequences. Prefill, decode and a mix of the two are all batches.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Batch {
    /// A sequence's rows are adjacent and in order.
    pub rows: Vec<Row>,
    pub sequences: Vec<Places>,
    /// The rows of each [`Op::Receive`](crate::plan::Op::Receive).
    pub inputs: Vec<Vec<f32>>,
    /// Empty, or one for each output: the back end then gives tokens in place of logits.
    pub choices: Vec<Choice>,
    /// Each row's `token` is then the number of an output of the batch before, which may still be running.
    pub is_chained: bool,
}

impl Batch {
    /// Adds `tokens` from `position` on. The last `outputs` of them get logits.
    ///
    /// Until the caller changes what this returns, windows use `pages` too, and the state is number 0.
    pub fn push(
        &mut self,
        tokens: &[Token],
        position: usize,
        pages: &[PageId],
        outputs: usize,
    ) -> &mut Places {
        let (sequence, end) = (self.sequences.len(), position + tokens.len());
        self.rows.extend(tokens.iter().enumerate().map(|(index, &token)| Row {
            token,
            position: (position + index) as u32,
            sequence,
            wants_logits: index + outputs >= tokens.len(),
        }));
        let (pages, state_before) =
            (pages[..end.div_ceil(PAGE_TOKENS)].to_vec(), (position > 0).then_some(0));
        self.sequences.push(Places {
            window_pages: pages.clone(),
            pages,
            state_before,
            end,
            ..Places::default()
        });
        &mut self.sequences[sequence]
    }

    /// A batch of one sequence that has the whole cache to itself.
    pub fn alone(tokens: &[Token], position: usize, outputs: usize, cache: CacheSize) -> Self {
        let mut batch = Self::default();
        let pages: Vec<_> = (0..(position + tokens.len()).div_ceil(PAGE_TOKENS) as PageId).collect();
        let ring = cache.window_pages.max(1) as PageId;
        batch.push(tokens, position, &pages, outputs).window_pages.iter_mut().for_each(|page| *page %= ring);
        batch
    }

    /// The page and the slot in it where a sequence keeps `position`.
    pub fn locate(&self, sequence: usize, position: usize, reach: Reach) -> (usize, usize) {
        (self.sequences[sequence].table(reach)[position / PAGE_TOKENS] as usize, position % PAGE_TOKENS)
    }

    pub fn adapter(&self, row: &Row) -> AdapterId {
        self.sequences[row.sequence].adapter
    }

    /// The positions that a row attends to.
    pub fn visible(&self, row: &Row, reach: Reach) -> Range<usize> {
        let end = row.position as usize + 1;
        match reach {
            Reach::Past => 0..end,
            Reach::Window(size) => end.saturating_sub(size)..end,
            Reach::Whole => 0..self.sequences[row.sequence].end,
        }
    }

    /// Each sequence that has rows, with their numbers.
    pub fn runs(&self) -> Vec<(&Places, Range<usize>)> {
        let (mut runs, mut first) = (Vec::new(), 0);
        for rows in self.rows.chunk_by(|a, b| a.sequence == b.sequence) {
            runs.push((&self.sequences[rows[0].sequence], first..first + rows.len()));
            first += rows.len();
        }
        runs
    }

    /// How large a cache this batch needs.
    pub fn spanned(&self) -> CacheSize {
        let count = |ids: &[PageId]| ids.iter().max().map_or(0, |&last| last as usize + 1);
        self.sequences.iter().fold(CacheSize::default(), |size, places| CacheSize {
            pages: size.pages.max(count(&places.pages)),
            window_pages: size.window_pages.max(count(&places.window_pages)),
            states: size.states.max(count(&[places.state_before.unwrap_or(0), places.state_after])),
        })
    }
}

/// The largest batches, for a back end that allocates everything at load.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Capacity {
    pub rows: usize,
    /// Rows that want logits, and also sequences.
    pub outputs: usize,
    pub cache: CacheSize,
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

    /// Every row of the finished batch in each of [`Plan::handover`]. Only a back end that can run the first
    /// layers of a split has them.
    fn handover(&self) -> Vec<Vec<f32>> {
        Vec::new()
    }

    fn selection(&self) -> Selection {
        Selection::Logits
    }

    /// What the finished batch's choices gave: tokens, [`Choice::NOT_FINITE`] or [`Choice::NO_CANDIDATE`].
    fn chosen(&self) -> &[Token] {
        &[]
    }

    /// The bytes allocated for the cache so far.
    fn cache_bytes(&self) -> u64;

    /// Starts to copy slots out, while no batch is under way. Once `poll` is ready, [`copies`](Self::copies) has them.
    fn copy_out(&mut self, _slots: &[Slot]) -> Result<()> {
        bail!(Internal, "this back end cannot save its cache")
    }

    /// Their layout is the back end's own.
    fn copies(&mut self) -> Vec<Vec<u8>> {
        Vec::new()
    }

    /// Fills a slot with a copy from a back end of the same kind and plan, while no batch is under way.
    fn copy_in(&mut self, _slot: Slot, _bytes: &[u8]) -> Result<()> {
        bail!(Internal, "this back end cannot restore its cache")
    }

    /// Runs a batch to its end, for callers that may block.
    fn run(&mut self, batch: Batch) -> Result<()> {
        self.submit(batch)?;
        block_on(|waker| self.poll(waker))
    }
}

/// The error for bytes that do not fill a slot exactly.
pub fn ensure_whole_copy(is_whole: bool) -> Result<()> {
    ensure!(is_whole, Integrity, "the saved cache has another layout");
    Ok(())
}

/// Polls until there is a result. Outside a browser, each poll works or waits, so this does not spin.
pub fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    loop {
        if let Poll::Ready(result) = poll(Waker::noop()) {
            return result;
        }
    }
}
