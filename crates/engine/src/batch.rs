//! The input of one forward pass: a ragged batch of tokens, with each sequence's block table.
//!
//! Rows of different sequences lie one after another with no padding, as in llama.cpp's `llama_batch`.

use alloc::vec::Vec;
use core::ops::Range;

use crate::{
    Token,
    kv_cache::{KvCacheSize, PAGE_TOKENS, PageId},
    lora::AdapterId,
    plan::EmbedIndex,
    sampling::SamplingParams,
    spec::AttentionMask,
};

/// One token at one position of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Row {
    pub token: Token,
    pub position: u32,
    /// An index into [`Batch::sequences`].
    pub sequence: usize,
    pub wants_logits: bool,
    /// Its position for a RoPE with several axes: time, height and width. In text the three are equal.
    pub axes: [u32; 3],
    /// If it has an embedding in place of a token, its index in [`Batch::embeddings`]. Its `token` is then 0.
    pub embedding: Option<u32>,
    /// If it is in a span that attends both ways, the position after that span, and otherwise 0. The first is
    /// for full-attention layers, and the second for sliding window layers.
    pub span_ends: [u32; 2],
}

/// A sequence's block table, which maps its positions to pages of the KV cache, and the rest of what a back
/// end must know of it.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct BlockTable {
    /// `[ceil(end / PAGE_TOKENS)]`. Position `p` is in page `pages[p / PAGE_TOKENS]`.
    pub pages: Vec<PageId>,
    /// The same for sliding window layers, which have a pool of their own. An entry that is outside the
    /// window of every row of the batch may name any page.
    pub window_pages: Vec<PageId>,
    /// The recurrent state that the sequence's first row reads. `None` means zeros.
    pub state_in: Option<PageId>,
    /// Where to write the recurrent state after its last row. It may equal `state_in`.
    pub state_out: PageId,
    /// The position after its last row.
    pub end: usize,
    /// The sequence's LoRA adapter.
    pub adapter: AdapterId,
}

impl BlockTable {
    pub fn pages_for(&self, mask: AttentionMask) -> &[PageId] {
        if mask.window().is_some() { &self.window_pages } else { &self.pages }
    }
}

/// Rows from any number of sequences. Prefill, decode and a mix of the two are all batches.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Batch {
    /// `[rows]`. A sequence's rows are adjacent, and in order of position.
    pub rows: Vec<Row>,
    /// `[sequences]`, indexed by [`Row::sequence`].
    pub sequences: Vec<BlockTable>,
    /// For each [`Op::Receive`](crate::plan::Op::Receive), its values: `[rows, width]`.
    pub inputs: Vec<Vec<f32>>,
    /// `[rows that have one, parts, hidden_size]`: see [`Op::MergeEmbeddings`](crate::plan::Op::MergeEmbeddings).
    pub embeddings: Vec<f32>,
    /// `[outputs]`, one for each row that wants logits: the back end then samples, and returns tokens. If it
    /// is empty, the back end returns logits, `[outputs, vocab_size]`.
    pub sampling_params: Vec<SamplingParams>,
    /// Multi-step decoding: each row's `token` is the index of an output of the previous batch, which may
    /// still be running. The back end feeds in the token that it sampled there, with no round trip to the
    /// host.
    pub is_chained: bool,
}

impl Batch {
    /// Adds a sequence with `tokens` from `position` on. The last `outputs` of them get logits.
    ///
    /// In the block table that this returns, sliding window layers use `pages` too, and the recurrent state
    /// is number 0. The caller may change that.
    pub fn push(
        &mut self,
        tokens: &[Token],
        position: usize,
        pages: &[PageId],
        outputs: usize,
    ) -> &mut BlockTable {
        let sequence = self.sequences.len();
        let end = position + tokens.len();
        self.rows.extend(tokens.iter().enumerate().map(|(index, &token)| Row {
            token,
            position: (position + index) as u32,
            sequence,
            wants_logits: index + outputs >= tokens.len(),
            axes: [(position + index) as u32; 3],
            embedding: None,
            span_ends: [0; 2],
        }));
        let pages = pages[..end.div_ceil(PAGE_TOKENS)].to_vec();
        let state_in = (position > 0).then_some(0);
        self.sequences.push(BlockTable {
            window_pages: pages.clone(),
            pages,
            state_in,
            end,
            ..BlockTable::default()
        });
        &mut self.sequences[sequence]
    }

    /// A batch of one sequence that has the whole KV cache to itself. Sliding window pages are used as a
    /// ring.
    pub fn single_sequence(tokens: &[Token], position: usize, outputs: usize, cache: KvCacheSize) -> Self {
        let mut batch = Self::default();
        let pages: Vec<_> = (0..(position + tokens.len()).div_ceil(PAGE_TOKENS) as PageId).collect();
        let ring = cache.window_pages.max(1) as PageId;
        batch.push(tokens, position, &pages, outputs).window_pages.iter_mut().for_each(|page| *page %= ring);
        batch
    }

    /// The page that holds a sequence's `position`, and the offset within it.
    pub fn locate(&self, sequence: usize, position: usize, mask: AttentionMask) -> (usize, usize) {
        (self.sequences[sequence].pages_for(mask)[position / PAGE_TOKENS] as usize, position % PAGE_TOKENS)
    }

    pub fn adapter(&self, row: &Row) -> AdapterId {
        self.sequences[row.sequence].adapter
    }

    /// The positions that a row attends to.
    pub fn attended_positions(&self, row: &Row, mask: AttentionMask) -> Range<usize> {
        let [before, after] = mask.reach();
        let position = row.position as usize;
        let span_end = row.span_ends[usize::from(mask.window().is_some())] as usize;
        let bounds = mask.bounds();
        // A row before the bounds, as in a warm-up, sees itself.
        position.saturating_sub(before).max(bounds.start.min(position))
            ..self.sequences[row.sequence].end.min(span_end.max(position + 1 + after)).min(bounds.end)
    }

    /// `[rows]`: the row of an embedding table that each looks up.
    pub fn table_rows(&self, index: EmbedIndex) -> Vec<u32> {
        let mut separated = None;
        let table_row = |row: &Row| match index {
            EmbedIndex::Token => row.token,
            EmbedIndex::Position { first } => row.position.saturating_sub(first),
            EmbedIndex::Zero => 0,
            EmbedIndex::Segment { separator } => {
                let is_second = separated == Some(row.sequence);
                if row.token == separator {
                    separated = Some(row.sequence);
                }
                is_second.into()
            }
        };
        self.rows.iter().map(table_row).collect()
    }

    /// Each sequence that has rows, with the range of its rows.
    pub fn sequence_rows(&self) -> Vec<(&BlockTable, Range<usize>)> {
        let mut ranges = Vec::new();
        let mut first = 0;
        for rows in self.rows.chunk_by(|a, b| a.sequence == b.sequence) {
            ranges.push((&self.sequences[rows[0].sequence], first..first + rows.len()));
            first += rows.len();
        }
        ranges
    }

    /// The smallest pools that hold every page and state that this batch names.
    pub fn required_cache_size(&self) -> KvCacheSize {
        let count = |ids: &[PageId]| ids.iter().max().map_or(0, |&last| last as usize + 1);
        self.sequences.iter().fold(KvCacheSize::default(), |size, block_table| KvCacheSize {
            pages: size.pages.max(count(&block_table.pages)),
            window_pages: size.window_pages.max(count(&block_table.window_pages)),
            states: size.states.max(count(&[block_table.state_in.unwrap_or(0), block_table.state_out])),
        })
    }
}
