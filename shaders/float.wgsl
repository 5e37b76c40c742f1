// Reads a matrix of F32, F16 or BF16.

// [rows][planes][parts]. Plane n has the nth 16 bytes of every part.
@group(0) @binding(#) var<storage, read> matrix$: array<vec4u>;

fn four_floats$(words: vec2u) -> vec4f {
    if IS_BF16$ {
        return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
    }
    return from_halves(words);
}

fn sixteen_floats$(at: u32) -> mat4x4f {
    let a = matrix$[at];
    let b = matrix$[at + shape.parts];
    if BITS$ == 32 {
        let c = matrix$[at + 2 * shape.parts];
        let d = matrix$[at + 3 * shape.parts];
        return mat4x4f(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(c), bitcast<vec4f>(d));
    }
    return mat4x4f(four_floats$(a.xy), four_floats$(a.zw), four_floats$(b.xy), four_floats$(b.zw));
}

// A row past the end repeats the last.
fn weights$(row: u32, part: u32) -> Weights {
    let at = min(row, shape.rows$ - 1) * shape.row_size$ + part;
    return Weights(sixteen_floats$(at), sixteen_floats$(at + shape.row_size$ / 2), vec2f(1.0), vec2f());
}
