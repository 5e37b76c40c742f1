// A cache of f16. Each head is padded to OCTETS × 8 dimensions.
//
//   keys    [page][head][octet][slot][8]   so that a thread for each position reads side by side
//   values  [page][head][slot][octet][8]   so that a thread for each dimension does

// each reader
@group(0) @binding(#) var<storage, read> keys: array<vec4u>;
@group(0) @binding(#) var<storage, read> values: array<vec2u>;

fn read_key(place: u32, octet: u32) -> mat2x4f {
    let key = keys[(place / PAGE_TOKENS * OCTETS + octet) * PAGE_TOKENS + place % PAGE_TOKENS];
    return mat2x4f(from_halves(key.xy), from_halves(key.zw));
}

fn read_value(place: u32, quad: u32) -> vec4f {
    return from_halves(values[2 * OCTETS * place + quad]);
}
// end

// each cache
@group(0) @binding(#) var<storage, read_write> keys: array<u32>;
@group(0) @binding(#) var<storage, read_write> values: array<u32>;

fn put_pair(place: u32, pair: u32, key: vec2f, value: vec2f) {
    let octet = (place / PAGE_TOKENS * OCTETS + pair / 4) * PAGE_TOKENS + place % PAGE_TOKENS;
    keys[4 * octet + pair % 4] = to_halves(key);
    values[4 * OCTETS * place + pair] = to_halves(value);
}

fn finish_place(place: u32, thread: u32) {}
// end
