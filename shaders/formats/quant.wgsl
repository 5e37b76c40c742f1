// Reads matrix `$` when it is quantised. Constants describe the format, so this file serves every quantised type.

// [rows, row_vec4s] Each row is a series of planes, which `layout.rs` in the GPU crate describes.
@group(0) @binding(#) var<storage, read> matrix$: array<vec4u>;

fn word$(plane: u32, index: u32) -> u32 {
    return matrix$[plane + index / 4][index % 4];
}

// Reassembles 32 codes from their bit planes. A row past the end is clamped to the last.
fn codes$(row: u32, sub_block: u32) -> Codes {
    let start = min(row, params.rows$ - 1) * params.row_vec4s$;
    var low = vec4u();
    var high = vec4u();
    if BITS$ == 8 {
        low = matrix$[start + sub_block];
        high = matrix$[start + params.sub_blocks + sub_block];
    }
    if (BITS$ & 4) != 0 {
        let nibbles = matrix$[start + sub_block];
        low = nibbles & vec4u(0x0f0f0f0f);
        high = (nibbles >> vec4u(4)) & vec4u(0x0f0f0f0f);
    }
    let bit_planes = start + (BITS$ & 4) / 4 * params.sub_blocks;
    if (BITS$ & 2) != 0 {
        const SHIFT = vec4u(BITS$ & 4);
        low |= ((vec4u(word$(bit_planes, 2 * sub_block)) >> vec4u(0, 2, 4, 6)) << SHIFT)
            & (vec4u(0x03030303) << SHIFT);
        high |= ((vec4u(word$(bit_planes, 2 * sub_block + 1)) >> vec4u(0, 2, 4, 6)) << SHIFT)
            & (vec4u(0x03030303) << SHIFT);
    }
    if (BITS$ & 1) != 0 {
        const SHIFT = vec4u(BITS$ & 6);
        let top_bits = vec4u(word$(bit_planes, (BITS$ & 2) * params.sub_blocks + sub_block)) >> vec4u(0, 1, 2, 3);
        low |= (top_bits << SHIFT) & (vec4u(0x01010101) << SHIFT);
        high |= ((top_bits >> vec4u(4)) << SHIFT) & (vec4u(0x01010101) << SHIFT);
    }
    if VALUE_BITS$ > BITS$ {
        low = lookup_table(TABLE$, BITS$, low);
        high = lookup_table(TABLE$, BITS$, high);
    }
    let scales = scales$(start, sub_block);
    return Codes(low, high, scales.xy, scales.zw);
}

// The scales of a sub-block's two halves, then their mins.
fn scales$(start: u32, sub_block: u32) -> vec4f {
    if SUB_BLOCKS_PER_BLOCK$ == 1 && HAS_MIN$ {
        let scale_and_min = word$(start + params.sub_block_plane$, sub_block);
        return vec2f(unpack_f16(scale_and_min), unpack_f16(scale_and_min >> 16)).xxyy;
    }
    let entry = word$(start + params.sub_block_plane$, sub_block / 2) >> (sub_block % 2 * 16);
    if SUB_BLOCKS_PER_BLOCK$ == 1 {
        return vec2f(select(unpack_f16(entry), bitcast<f32>(entry << 16), IS_BF16$), 0.0).xxyy;
    }
    let block = word$(start + params.block_plane$, sub_block / SUB_BLOCKS_PER_BLOCK$);
    let sub_scales = vec2f(bitcast<vec2i>(vec2u(entry << 24, entry << 16)) >> vec2u(24));
    if !HAS_MIN$ {
        return vec4f(bitcast<f32>(block) * sub_scales, 0.0, 0.0);
    }
    let scale_and_min = vec2f(unpack_f16(block), unpack_f16(block >> 16));
    if HAS_MIN_PER_HALF$ {
        return scale_and_min.xxyy * vec4f((vec4u(entry) >> vec4u(0, 8, 4, 12)) & vec4u(15));
    }
    return (scale_and_min * sub_scales).xxyy;
}

fn weights$(row: u32, sub_block: u32) -> Weights {
    let codes = codes$(row, sub_block);
    return Weights(bytes_to_floats(codes.low, OFFSET$), bytes_to_floats(codes.high, OFFSET$), codes.scales, codes.mins);
}
