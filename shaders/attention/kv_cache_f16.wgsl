// Reads and writes an f16 KV cache. Each head is padded to HEAD_VEC8S * 8 dimensions.
//
// Keys and values have different layouts, so that both reads coalesce: attention has a thread per position for the
// keys, and a thread per eight dimensions for the values.

#if reads_cache
// [pages, kv_heads, HEAD_VEC8S, PAGE_TOKENS] Eight f16 each.
@group(0) @binding(#) var<storage, read> key_cache: array<vec4u>;
// [pages, kv_heads, PAGE_TOKENS, HEAD_VEC8S] Eight f16 each.
@group(0) @binding(#) var<storage, read> value_cache: array<vec4u>;

fn read_key(slot: u32, vec8_index: u32) -> mat2x4f {
    let key = key_cache[(slot / PAGE_TOKENS * HEAD_VEC8S + vec8_index) * PAGE_TOKENS + slot % PAGE_TOKENS];
    return mat2x4f(unpack_4xf16(key.xy), unpack_4xf16(key.zw));
}

fn read_value(slot: u32, vec8_index: u32) -> mat2x4f {
    let value = value_cache[HEAD_VEC8S * slot + vec8_index];
    return mat2x4f(unpack_4xf16(value.xy), unpack_4xf16(value.zw));
}
#end

#if writes_cache
// [pages, kv_heads, HEAD_VEC8S, PAGE_TOKENS, 4] Two f16 each.
@group(0) @binding(#) var<storage, read_write> key_cache: array<u32>;
// [pages, kv_heads, PAGE_TOKENS, 4 * HEAD_VEC8S] Two f16 each.
@group(0) @binding(#) var<storage, read_write> value_cache: array<u32>;

// Writes dimensions 2 * pair and 2 * pair + 1.
fn write_kv_pair(slot: u32, pair: u32, key: vec2f, value: vec2f) {
    let vec8_index = (slot / PAGE_TOKENS * HEAD_VEC8S + pair / 4) * PAGE_TOKENS + slot % PAGE_TOKENS;
    key_cache[4 * vec8_index + pair % 4] = pack_2xf16(key);
    value_cache[4 * HEAD_VEC8S * slot + pair] = pack_2xf16(value);
}

// Only a quantised KV cache has work left to do.
fn finish_kv_write(slot: u32, thread: u32) {}
#end
