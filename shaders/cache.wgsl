// Where the cache keeps a position. A slice of the cache has cache_heads heads.

// Every sequence's page table.
@group(0) @binding(#) var<storage, read> pages: array<u32>;

// A number in [page][head][slot].
fn find_place(row: Row, position: u32, head: u32) -> u32 {
    let table = select(row.window_pages, row.pages, shape.window == ABSENT);
    return (pages[table + position / PAGE_TOKENS] * shape.cache_heads + head) * PAGE_TOKENS + position % PAGE_TOKENS;
}
