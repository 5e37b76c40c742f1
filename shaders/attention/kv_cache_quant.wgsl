// Reads and writes a quantised KV cache: signed BITS-bit codes, with an f16 scale per block of 32 dimensions. Each
// head is padded to BLOCKS blocks, whose codes take WORDS words.

const CODES_PER_WORD = 32 / BITS;
const WORDS = BLOCKS * BITS;

fn key_word(slot: u32, word: u32) -> u32 {
    return (slot / PAGE_TOKENS * (WORDS + BLOCKS) + word) * PAGE_TOKENS + slot % PAGE_TOKENS;
}

#if reads_cache
// [pages, kv_heads, WORDS + BLOCKS, PAGE_TOKENS] The codes, then a word per block with the key's scale in its low
// half and the value's in its high half.
@group(0) @binding(#) var<storage, read> key_cache: array<u32>;
// [pages, kv_heads, PAGE_TOKENS, WORDS]
@group(0) @binding(#) var<storage, read> value_cache: array<u32>;

// Sign-extends four codes of a word.
fn unpack_codes(word: u32, vec4_index: u32) -> vec4f {
    let left_aligned = vec4u(word) << (32 - BITS * (4 * vec4_index % CODES_PER_WORD + vec4u(1, 2, 3, 4)));
    return vec4f(bitcast<vec4i>(left_aligned) >> vec4u(32 - BITS));
}

fn read_key(slot: u32, vec8_index: u32) -> mat2x4f {
    let low = unpack_codes(key_cache[key_word(slot, 8 * vec8_index / CODES_PER_WORD)], 0);
    let high = unpack_codes(key_cache[key_word(slot, (8 * vec8_index + 4) / CODES_PER_WORD)], 1);
    return mat2x4f(low, high) * unpack_f16(key_cache[key_word(slot, WORDS + vec8_index / 4)]);
}

fn read_value(slot: u32, vec8_index: u32) -> mat2x4f {
    let low = unpack_codes(value_cache[slot * WORDS + 8 * vec8_index / CODES_PER_WORD], 0);
    let high = unpack_codes(value_cache[slot * WORDS + (8 * vec8_index + 4) / CODES_PER_WORD], 1);
    return mat2x4f(low, high) * unpack_f16(key_cache[key_word(slot, WORDS + vec8_index / 4)] >> 16);
}
#end

#if writes_cache
// [pages, kv_heads, WORDS + BLOCKS, PAGE_TOKENS] As above.
@group(0) @binding(#) var<storage, read_write> key_cache: array<u32>;
// [pages, kv_heads, PAGE_TOKENS, WORDS]
@group(0) @binding(#) var<storage, read_write> value_cache: array<u32>;

// [32 * BLOCKS] The key (x) and the value (y) of each dimension, before quantisation.
var<workgroup> staged: array<vec2f, 32 * BLOCKS>;

// Stages dimensions 2 * pair and 2 * pair + 1.
fn write_kv_pair(slot: u32, pair: u32, key: vec2f, value: vec2f) {
    staged[2 * pair] = vec2f(key.x, value.x);
    staged[2 * pair + 1] = vec2f(key.y, value.y);
}

// Quantises the staged head, with a thread per block.
fn finish_kv_write(slot: u32, thread: u32) {
    workgroupBarrier();
    if thread >= BLOCKS {
        return;
    }
    let end = min(32 * thread + 32, params.head_size);
    var signed_absmax = vec2f();
    for (var at = 32 * thread; at < end; at++) {
        signed_absmax = select(signed_absmax, staged[at], abs(staged[at]) > abs(signed_absmax));
    }
    let min_code = -f32(1u << (BITS - 1));
    let packed_scales = pack_2xf16(signed_absmax / min_code);
    key_cache[key_word(slot, WORDS + thread)] = packed_scales;
    let scales = vec2f(unpack_f16(packed_scales), unpack_f16(packed_scales >> 16));
    let divisors = select(scales, vec2f(1.0), scales == vec2f());
    for (var word = thread * BITS; word < (thread + 1) * BITS; word++) {
        var packed = vec2u();
        for (var at = word * CODES_PER_WORD; at < min((word + 1) * CODES_PER_WORD, end); at++) {
            let codes = vec2i(round(clamp(staged[at] / divisors, vec2f(min_code), vec2f(-1.0 - min_code))));
            packed |= (bitcast<vec2u>(codes) & vec2u((1u << BITS) - 1)) << vec2u(at % CODES_PER_WORD * BITS);
        }
        key_cache[key_word(slot, word)] = packed.x;
        value_cache[slot * WORDS + word] = packed.y;
    }
}
#end
