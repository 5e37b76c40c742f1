// How many workgroups share a sequence's positions in decode. `kv_splits` in the GPU crate sizes the grid by the
// same rule.

fn kv_splits() -> u32 {
    let chunks = (min(batch.longest, params.sliding_window) - 1) / params.chunk_positions + 1;
    return min(chunks, min(params.max_splits, MAX_SPLIT_ROWS / batch.count));
}
