// The batch descriptor: everything that changes from one step to the next. `inputs.rs` in the GPU crate writes it.

// One token of one sequence.
struct Row {
    // In a chained batch, an index into the tokens that the previous batch sampled.
    token: u32,
    position: u32,
    // Where its sequence's block table starts in `block_tables`.
    block_table: u32,
    // Its index in the whole batch, before the rows that need no logits were dropped.
    source_row: u32,
    // These two are not about this row. Entry n describes prefill's nth query tile: consecutive rows of one
    // sequence, whose attention is computed together.
    tile_start: u32,
    tile_rows: u32,
    // Like `block_table`, for sliding window layers.
    window_block_table: u32,
    // The position after its sequence's last row.
    end: u32,
}

struct Batch {
    // The number of rows.
    count: u32,
    // The most positions in any sequence.
    longest: u32,
    // How many batches come before this one in its chain. It is 0 unless this one is chained.
    chain_index: u32,
    @align(16) rows: array<Row, MAX_ROWS>,
}

// A header, then [MAX_ROWS] rows.
@group(0) @binding(#) var<uniform> batch: Batch;
