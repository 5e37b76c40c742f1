// Reads matrix `$` when it is F32, F16 or BF16.

// [rows, planes, sub_blocks] Plane n holds the nth 16 bytes of every sub-block: 8 planes for F32, and otherwise 4.
@group(0) @binding(#) var<storage, read> matrix$: array<vec4u>;

fn unpack4_$(words: vec2u) -> vec4f {
    if IS_BF16$ {
        return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
    }
    return unpack_4xf16(words);
}

fn read16_$(at: u32) -> mat4x4f {
    let a = matrix$[at];
    let b = matrix$[at + params.sub_blocks];
    if BITS$ == 32 {
        let c = matrix$[at + 2 * params.sub_blocks];
        let d = matrix$[at + 3 * params.sub_blocks];
        return mat4x4f(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(c), bitcast<vec4f>(d));
    }
    return mat4x4f(unpack4_$(a.xy), unpack4_$(a.zw), unpack4_$(b.xy), unpack4_$(b.zw));
}

// Reads 32 weights. A row past the end is clamped to the last.
fn weights$(row: u32, sub_block: u32) -> Weights {
    let at = min(row, params.rows$ - 1) * params.row_vec4s$ + sub_block;
    return Weights(read16_$(at), read16_$(at + params.row_vec4s$ / 2), vec2f(1.0), vec2f());
}
