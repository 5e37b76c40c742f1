// Reads a quantised matrix. `layout.rs` in the GPU crate describes the planes of a row.

// [rows][row_size]
@group(0) @binding(#) var<storage, read> matrix$: array<vec4u>;

fn word$(plane: u32, index: u32) -> u32 {
    return matrix$[plane + index / 4][index % 4];
}

// A row past the end repeats the last.
fn codes$(row: u32, part: u32) -> Codes {
    let start = min(row, shape.rows$ - 1) * shape.row_size$;
    let first = matrix$[start + part];
    var low = first & vec4u(0x0f0f0f0f);
    var high = (first >> vec4u(4)) & vec4u(0x0f0f0f0f);
    if BITS$ == 5 {
        let fifth = vec4u(word$(start + shape.parts, part)) >> vec4u(0, 1, 2, 3);
        low |= (fifth << vec4u(4)) & vec4u(0x10101010);
        high |= fifth & vec4u(0x10101010);
    } else if BITS$ == 6 {
        let shifts = vec4u(0, 2, 4, 6);
        low |= ((vec4u(word$(start + shape.parts, 2 * part)) >> shifts) << vec4u(4)) & vec4u(0x30303030);
        high |= ((vec4u(word$(start + shape.parts, 2 * part + 1)) >> shifts) << vec4u(4)) & vec4u(0x30303030);
    } else if BITS$ == 8 {
        low = first;
        high = matrix$[start + shape.parts + part];
    }

    let own = word$(start + shape.part_plane$, part / 2) >> (part % 2 * 16);
    if BLOCK_PARTS$ == 1 {
        return Codes(low, high, vec2f(from_half(own)), 0.0);
    }
    let block = word$(start + shape.block_plane$, part / BLOCK_PARTS$);
    let factors = vec2f(bitcast<vec2i>(vec2u(own << 24, own << 16)) >> vec2u(24));
    if HAS_MIN$ {
        return Codes(low, high, from_half(block) * factors.xx, from_half(block >> 16) * factors.y);
    }
    return Codes(low, high, from_half(block) * factors, 0.0);
}

fn weights$(row: u32, part: u32) -> Weights {
    let codes = codes$(row, part);
    return Weights(widen(codes.low, OFFSET$), widen(codes.high, OFFSET$), codes.scales, codes.minimum);
}
