// Addressing of the paged KV cache, as in PagedAttention (Kwon et al., 2023). A sequence's block table lists its
// pages, each of which holds PAGE_TOKENS positions. One binding holds `kv_heads` of the layer's KV heads.

// The slot of a position: a flat index into [pages, kv_heads, PAGE_TOKENS].
fn find_slot(row: Row, position: u32, head: u32) -> u32 {
    let table = select(row.window_block_table, row.block_table, params.sliding_window == NONE);
    return (batch_tables[table + position / PAGE_TOKENS] * params.kv_heads + head) * PAGE_TOKENS
        + position % PAGE_TOKENS;
}
