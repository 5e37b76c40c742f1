//! Packs whole token sequences into batches, for tools that run without a scheduler.

use minnow_engine::{
    Token,
    batch::Batch,
    kv_cache::{PAGE_TOKENS, PageId},
};

/// Whole sequences in one batch, each with its own block table and recurrent state.
pub fn batch_of<'a>(sequences: impl IntoIterator<Item = &'a [Token]>) -> Batch {
    let mut batch = Batch::default();
    let mut first_page = 0;
    for (state, tokens) in (0..).zip(sequences) {
        let pages: Vec<_> = (first_page..).take(tokens.len().div_ceil(PAGE_TOKENS)).collect();
        batch.push(tokens, 0, &pages, tokens.len()).state_out = state;
        first_page += pages.len() as PageId;
    }
    batch
}

/// Sequence packing: groups adjacent items up to `rows` tokens in all, since short sequences alone would underuse
/// the kernels. A longer item is a group by itself.
pub fn pack_sequences<T>(items: &[T], rows: usize, length: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut groups = Vec::new();
    let mut first = 0;
    let mut filled = 0;
    for (at, item) in items.iter().enumerate() {
        if at > first && filled + length(item) > rows {
            groups.push(&items[first..at]);
            first = at;
            filled = 0;
        }
        filled += length(item);
    }
    groups.extend(Some(&items[first..]).filter(|rest| !rest.is_empty()));
    groups
}

/// Enough rows to keep the kernels busy, and few enough to keep the buffers in the CPU's cache.
pub const BATCH_ROWS: usize = 512;

pub fn batches_of(sequences: &[Vec<Token>]) -> Vec<Batch> {
    let groups = pack_sequences(sequences, BATCH_ROWS, Vec::len);
    groups.into_iter().map(|group| batch_of(group.iter().map(Vec::as_slice))).collect()
}

pub fn tokens_in(batches: &[Batch]) -> usize {
    batches.iter().map(|batch| batch.rows.len()).sum()
}

/// Enough tokens to rank a model's tensors or layers by sensitivity.
pub const RANKING_TOKENS: usize = 8192;

/// An evenly spaced subset of the batches, with about `max_tokens` tokens.
pub fn subsample(batches: &[Batch], max_tokens: usize) -> Vec<Batch> {
    batches.iter().step_by(tokens_in(batches).div_ceil(max_tokens).max(1)).cloned().collect()
}
