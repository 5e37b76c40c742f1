// Reads a quantised matrix. `layout.rs` in the GPU crate describes the planes of a row.

// [rows][row_size]
@group(0) @binding(#) var<storage, read> matrix$: array<vec4u>;

fn word$(plane: u32, index: u32) -> u32 {
    return matrix$[plane + index / 4][index % 4];
}

// A row past the end repeats the last.
fn codes$(row: u32, part: u32) -> Codes {
    let start = min(row, shape.rows$ - 1) * shape.row_size$;
    var low = vec4u();
    var high = vec4u();
    if BITS$ == 8 {
        low = matrix$[start + part];
        high = matrix$[start + shape.parts + part];
    }
    if (BITS$ & 4) != 0 {
        let nibbles = matrix$[start + part];
        low = nibbles & vec4u(0x0f0f0f0f);
        high = (nibbles >> vec4u(4)) & vec4u(0x0f0f0f0f);
    }
    let rest = start + (BITS$ & 4) / 4 * shape.parts;
    if (BITS$ & 2) != 0 {
        const PLACE = vec4u(BITS$ & 4);
        low |= ((vec4u(word$(rest, 2 * part)) >> vec4u(0, 2, 4, 6)) << PLACE) & (vec4u(0x03030303) << PLACE);
        high |= ((vec4u(word$(rest, 2 * part + 1)) >> vec4u(0, 2, 4, 6)) << PLACE) & (vec4u(0x03030303) << PLACE);
    }
    if (BITS$ & 1) != 0 {
        const PLACE = vec4u(BITS$ & 6);
        let tops = vec4u(word$(rest, (BITS$ & 2) * shape.parts + part)) >> vec4u(0, 1, 2, 3);
        low |= (tops << PLACE) & (vec4u(0x01010101) << PLACE);
        high |= ((tops >> vec4u(4)) << PLACE) & (vec4u(0x01010101) << PLACE);
    }
    if WIDTH$ > BITS$ {
        low = look_up(TABLE$, BITS$, low);
        high = look_up(TABLE$, BITS$, high);
    }
    let scales = scales$(start, part);
    return Codes(low, high, scales.xy, scales.zw);
}

// The scale of each half, and then the minimum of each.
fn scales$(start: u32, part: u32) -> vec4f {
    if BLOCK_PARTS$ == 1 && HAS_MIN$ {
        let both = word$(start + shape.part_plane$, part);
        return vec2f(from_half(both), from_half(both >> 16)).xxyy;
    }
    let own = word$(start + shape.part_plane$, part / 2) >> (part % 2 * 16);
    if BLOCK_PARTS$ == 1 {
        return vec2f(select(from_half(own), bitcast<f32>(own << 16), IS_BF16$), 0.0).xxyy;
    }
    let block = word$(start + shape.block_plane$, part / BLOCK_PARTS$);
    let factors = vec2f(bitcast<vec2i>(vec2u(own << 24, own << 16)) >> vec2u(24));
    if !HAS_MIN$ {
        return vec4f(bitcast<f32>(block) * factors, 0.0, 0.0);
    }
    let both = vec2f(from_half(block), from_half(block >> 16));
    if SPLITS_MIN$ {
        return both.xxyy * vec4f((vec4u(own) >> vec4u(0, 8, 4, 12)) & vec4u(15));
    }
    return (both * factors).xxyy;
}

fn weights$(row: u32, part: u32) -> Weights {
    let codes = codes$(row, part);
    return Weights(widen(codes.low, OFFSET$), widen(codes.high, OFFSET$), codes.scales, codes.minima);
}
