// All that changes from one step to the next.

struct Row {
    // In a chained batch, the number of an output of the batch before.
    token: u32,
    position: u32,
    // Where its sequence's page table starts.
    pages: u32,
    // Its number before any rows were dropped.
    origin: u32,
    // Entry n also describes the nth run of rows that attend together.
    tile_start: u32,
    tile_rows: u32,
    // As `pages`, for layers with a window.
    window_pages: u32,
    // The position after its sequence's last row.
    end: u32,
}

struct Batch {
    count: u32,
    // Attention for a few rows is split into this many spans of `span` positions.
    spans: u32,
    span: u32,
    is_chained: u32,
    rows: array<Row, MAX_ROWS>,
}

@group(0) @binding(#) var<uniform> batch: Batch;
