// Reads a quantised matrix. Constants describe the format, so this file serves every quantised type, and every
// kernel. With a constant `quad`, each choice below is made by the compiler.

// The bits of a code that are in its first plane.
const LOW_BITS = select(select(min(2u, BITS), 4u, BITS >= 4), 8u, BITS == 8);
const EACH_BYTE = 0x01010101u;

// Moves bit `source` of each word to bit `destination`.
fn move_bits(words: vec4u, source: u32, destination: u32) -> vec4u {
    return select(words >> vec4u(source - destination), words << vec4u(destination - source), destination > source);
}

// Where a quad's bits are in each byte of its first plane.
fn low_position(quad: u32) -> u32 {
    return select(quad * LOW_BITS % 8, quad / 4 * 4, LOW_BITS == 4);
}

// A quad's four codes, one in each byte, from bit `code_position(quad)` up. The other bits are arbitrary, so that
// the caller's mask and shift are the only ones.
fn read_codes(panel: u32, sub_block: u32, quad: u32) -> vec4u {
    let low = read_plane(panel, sub_block, select(quad % LOW_BITS, quad / 4, LOW_BITS == 2));
    if BITS == LOW_BITS {
        return low;
    }
    const HAS_TWO_MORE = BITS - LOW_BITS == 2;
    let high = read_plane(panel, sub_block, LOW_BITS + select(0, quad / 4, HAS_TWO_MORE));
    const LOW_MASK = vec4u(((1u << LOW_BITS) - 1) * EACH_BYTE);
    return (move_bits(low, low_position(quad), 0) & LOW_MASK)
        | (move_bits(high, select(quad, quad % 4 * 2, HAS_TWO_MORE), LOW_BITS) & ~LOW_MASK);
}

fn code_position(quad: u32) -> u32 {
    return select(0, low_position(quad), BITS == LOW_BITS);
}

// A quad's codes with nothing else in their bytes.
fn read_bare_codes(panel: u32, sub_block: u32, quad: u32) -> vec4u {
    return (read_codes(panel, sub_block, quad) >> vec4u(code_position(quad))) & vec4u(((1u << BITS) - 1) * EACH_BYTE);
}

// The signed dot product takes an 8-bit value with its top bit flipped. Narrower ones it takes as they are.
const SIGN_FLIP = select(0u, 0x80u, HAS_SIGNED_BYTES && VALUE_BITS == 8);
// The byte that stands for a weight of zero.
const BYTE_ZERO = OFFSET - SIGN_FLIP;

#if has_table
const VALUE_ZERO = 0f;

// [16] The value of each code, as a float and as a byte. No two entries share a bank, so a lookup never conflicts.
var<workgroup> levels: array<f32, 16>;
var<workgroup> level_bytes: array<u32, 16>;

fn load_levels(thread: u32) {
    if thread < 16 {
        let value = extractBits(TABLE[thread / 4], thread % 4 * 8, 8);
        levels[thread] = f32(value) - f32(OFFSET);
        level_bytes[thread] = value ^ SIGN_FLIP;
    }
    workgroupBarrier();
}

// Taking a whole byte is one instruction, or part of one.
fn look_up(indexes: vec4u, byte: u32) -> vec4f {
    let at = (indexes >> vec4u(8 * byte)) & vec4u(0xff);
    return vec4f(levels[at.x], levels[at.y], levels[at.z], levels[at.w]);
}

fn look_up_byte(indexes: vec4u, byte: u32) -> vec4u {
    let at = (indexes >> vec4u(8 * byte)) & vec4u(0xff);
    return vec4u(level_bytes[at.x], level_bytes[at.y], level_bytes[at.z], level_bytes[at.w]) << vec4u(8 * byte);
}

fn read_values(panel: u32, sub_block: u32, quad: u32) -> mat4x4f {
    let indexes = read_bare_codes(panel, sub_block, quad);
    return mat4x4f(look_up(indexes, 0), look_up(indexes, 1), look_up(indexes, 2), look_up(indexes, 3));
}

fn read_bytes(panel: u32, sub_block: u32, quad: u32) -> vec4u {
    let indexes = read_bare_codes(panel, sub_block, quad);
    return look_up_byte(indexes, 0) + look_up_byte(indexes, 1) + look_up_byte(indexes, 2) + look_up_byte(indexes, 3);
}
#else
// A code is its own value, except that a single bit is doubled.
const VALUE_ZERO = f32((1u << VALUE_BITS) + OFFSET);

fn load_levels(thread: u32) {}

// Converts the codes at `position` and `position + 16` to 2^VALUE_BITS + value, by masking them into the top of
// the mantissas of two f16. Many GPUs then multiply an f16 as it is, with no conversion.
fn code_pairs(codes: vec4u, position: u32) -> mat2x4f {
    const MANTISSAS = ((1u << BITS) - 1) << (10 - BITS);
    const EXPONENTS = (15 + VALUE_BITS) << 10;
    return unpack_pairs((move_bits(codes, position, 10 - BITS) & vec4u(MANTISSAS * 0x10001)) | vec4u(EXPONENTS * 0x10001));
}

fn read_values(panel: u32, sub_block: u32, quad: u32) -> mat4x4f {
    let codes = read_codes(panel, sub_block, quad);
    let even = code_pairs(codes, code_position(quad));
    let odd = code_pairs(codes, code_position(quad) + 8);
    return mat4x4f(even[0], odd[0], even[1], odd[1]);
}

// A quad's values as the four bytes of each row's word, for a packed dot product.
fn read_bytes(panel: u32, sub_block: u32, quad: u32) -> vec4u {
    if BITS == 1 {
        return move_bits(read_codes(panel, sub_block, quad), quad, 1) & vec4u(2 * EACH_BYTE);
    }
    return read_bare_codes(panel, sub_block, quad) ^ vec4u(SIGN_FLIP * EACH_BYTE);
}
#end

// The small integers by which a super-block's scales are multiplied: a byte for each row.
fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24, 16, 8, 0)) >> vec4u(24));
}

fn nibbles(word: u32, position: u32) -> vec4f {
    return vec4f((vec4u(word) >> (vec4u(0, 8, 16, 24) + position)) & vec4u(15));
}

fn read_scales(panel: u32, sub_block: u32, group: u32) -> Scales {
    if !HAS_SUB_SCALES && HAS_MIN {
        let both = matrix[panel + params.sub_block_plane + sub_block];
        return Scales(unpack_4xf16(both.xy), unpack_4xf16(both.zw));
    }
    let index = sub_block / select(SUB_BLOCKS_PER_BLOCK, 1u, HAS_SUB_SCALES);
    let two_entries = matrix[panel + params.sub_block_plane + index / 2];
    let entry = select(two_entries.xy, two_entries.zw, index % 2 == 1);
    if !HAS_SUB_SCALES {
        let of_bf16 = bitcast<vec4f>((entry.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
        return Scales(select(unpack_4xf16(entry), of_bf16, IS_BF16), vec4f());
    }
    let of_group = select(entry.x, entry.y, group == 1);
    if IS_FLOAT8 {
        // A byte is the exponent and the first three bits of an f16's mantissa. An f32's exponent bias is 112 more.
        let bytes = (vec4u(of_group) >> vec4u(0, 8, 16, 24)) & vec4u(0xff);
        let scales = bitcast<vec4f>((bytes << vec4u(20)) + (112u << 23));
        return Scales(select(scales, vec4f(), bytes == vec4u()), vec4f());
    }
    let block = matrix[panel + params.block_plane + sub_block / 8];
    if !HAS_MIN {
        return Scales(bitcast<vec4f>(block) * signed_bytes(of_group), vec4f());
    }
    if GROUPS == 2 {
        return Scales(unpack_4xf16(block.xy) * nibbles(of_group, 0), unpack_4xf16(block.zw) * nibbles(of_group, 4));
    }
    return Scales(unpack_4xf16(block.xy) * signed_bytes(entry.x), unpack_4xf16(block.zw) * signed_bytes(entry.y));
}

// A row's f16 scales may be stored 1,024 times larger, since `unpack2x16float` is allowed to flush a subnormal.
// This undoes that.
fn row_factors(panel: u32) -> vec4f {
    return bitcast<vec4f>(matrix[panel + params.panel_vec4s - 1]);
}
