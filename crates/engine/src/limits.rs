//! Limits that several modules or crates share. Most bound the work in flight: the scheduler keeps to those,
//! and the KV cache and the back ends are sized by them.

/// The most prefill rows in a batch, unless the model needs each sequence in one batch.
pub const MAX_PREFILL_ROWS: usize = 256;

/// The most draft tokens that a sequence may have. With the token before them, they fill whole matmul tiles.
pub const MAX_DRAFT_TOKENS: usize = 15;

/// The most [chained](crate::batch::Batch::is_chained) batches that may be unfinished at once.
pub const MAX_CHAINED_BATCHES: usize = 32;

/// The size limit of a grammar for constrained decoding, and so of any schema or list of tools in it.
pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;
