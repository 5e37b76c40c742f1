// The size of the batch, which changes from one step to the next. `inputs.rs` in the GPU crate writes it.

struct Batch {
    // The number of rows.
    count: u32,
    // The most positions in any sequence.
    longest: u32,
    // How many batches come before this one in its chain. It is 0 unless this one is chained.
    chain_index: u32,
    // Where its rows start in `batch_tables`: see rows.wgsl.
    first_row_word: u32,
}

// One Batch.
@group(0) @binding(#) var<uniform> batch: Batch;
