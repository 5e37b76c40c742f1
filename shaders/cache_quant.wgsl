// A cache of signed codes of BITS each. Each head is padded to BLOCKS × 32 dimensions, which take WORDS.
//
//   keys    [page][head][word][slot]   the codes, and then for each block its two scales: the key's and the value's
//   values  [page][head][slot][word]

const CODES_IN_WORD = 32 / BITS;
const WORDS = BLOCKS * BITS;

fn key_word(place: u32, word: u32) -> u32 {
    return (place / PAGE_TOKENS * (WORDS + BLOCKS) + word) * PAGE_TOKENS + place % PAGE_TOKENS;
}

// each reader
@group(0) @binding(#) var<storage, read> keys: array<u32>;
@group(0) @binding(#) var<storage, read> values: array<u32>;

fn quad_of(word: u32, quad: u32) -> vec4f {
    let tops = vec4u(word) << (32 - BITS * (4 * quad % CODES_IN_WORD + vec4u(1, 2, 3, 4)));
    return vec4f(bitcast<vec4i>(tops) >> vec4u(32 - BITS));
}

fn read_key(place: u32, octet: u32) -> mat2x4f {
    let low = quad_of(keys[key_word(place, 8 * octet / CODES_IN_WORD)], 0);
    let high = quad_of(keys[key_word(place, (8 * octet + 4) / CODES_IN_WORD)], 1);
    return mat2x4f(low, high) * from_half(keys[key_word(place, WORDS + octet / 4)]);
}

fn read_value(place: u32, quad: u32) -> vec4f {
    let scale = from_half(keys[key_word(place, WORDS + quad / 8)] >> 16);
    return quad_of(values[place * WORDS + 4 * quad / CODES_IN_WORD], quad) * scale;
}
// end

// each cache
@group(0) @binding(#) var<storage, read_write> keys: array<u32>;
@group(0) @binding(#) var<storage, read_write> values: array<u32>;

// The key's and the value's, for each dimension.
var<workgroup> staged: array<vec2f, 32 * BLOCKS>;

fn put_pair(place: u32, pair: u32, key: vec2f, value: vec2f) {
    staged[2 * pair] = vec2f(key.x, value.x);
    staged[2 * pair + 1] = vec2f(key.y, value.y);
}

fn finish_place(place: u32, thread: u32) {
    workgroupBarrier();
    if thread >= BLOCKS {
        return;
    }
    let end = min(32 * thread + 32, shape.size);
    var extreme = vec2f();
    for (var at = 32 * thread; at < end; at++) {
        extreme = select(extreme, staged[at], abs(staged[at]) > abs(extreme));
    }
    let lowest = -f32(1u << (BITS - 1));
    let halves = to_halves(extreme / lowest);
    keys[key_word(place, WORDS + thread)] = halves;
    let scales = vec2f(from_half(halves), from_half(halves >> 16));
    let steps = select(scales, vec2f(1.0), scales == vec2f());
    for (var word = thread * BITS; word < (thread + 1) * BITS; word++) {
        var packed = vec2u();
        for (var at = word * CODES_IN_WORD; at < min((word + 1) * CODES_IN_WORD, end); at++) {
            let codes = vec2i(round(clamp(staged[at] / steps, vec2f(lowest), vec2f(-1.0 - lowest))));
            packed |= (bitcast<vec2u>(codes) & vec2u((1u << BITS) - 1)) << vec2u(at % CODES_IN_WORD * BITS);
        }
        keys[key_word(place, word)] = packed.x;
        values[place * WORDS + word] = packed.y;
    }
}
// end
