// Where the cache keeps things, in f16. A slice has cache_heads heads, each padded to OCTETS × 8 dimensions.
//
//   keys    [page][head][octet][slot][8]   so that a thread for each position reads side by side
//   values  [page][head][slot][octet][8]   so that a thread for each dimension does

// Every sequence's page table.
@group(0) @binding(#) var<storage, read> pages: array<u32>;

// The first octet of a head's page.
fn page_start(row: Row, position: u32, head: u32) -> u32 {
    let table = select(row.window_pages, row.pages, shape.window == ABSENT);
    return (pages[table + position / PAGE_TOKENS] * shape.cache_heads + head) * PAGE_TOKENS * OCTETS;
}
