// The rows of the batch and its sequences' block tables. They share a binding, since a shader may have only eight.

// One token of one sequence.
struct Row {
    // In a chained batch, an index into the tokens that the previous batch sampled.
    token: u32,
    position: u32,
    // Where its sequence's block table starts in `batch_tables`.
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
    // In a cross-encoder, 0 for the query and 1 for the document.
    segment: u32,
    // The index of its embedding, or NONE for a token.
    embedding: u32,
    // The position after its span, if that attends both ways: in full-attention and in sliding window layers.
    span_ends: vec2u,
}

// [words] Every block table, each entry of which is a page's id, and then the rows.
@group(0) @binding(#) var<storage, read> batch_tables: array<u32>;

fn batch_row(index: u32) -> Row {
    let at = batch.first_row_word + 12 * index;
    return Row(
        batch_tables[at],
        batch_tables[at + 1],
        batch_tables[at + 2],
        batch_tables[at + 3],
        batch_tables[at + 4],
        batch_tables[at + 5],
        batch_tables[at + 6],
        batch_tables[at + 7],
        batch_tables[at + 8],
        batch_tables[at + 9],
        vec2u(batch_tables[at + 10], batch_tables[at + 11]),
    );
}
