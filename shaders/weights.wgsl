// What every format unpacks to: a part, which is 32 consecutive weights of a row.

// Weight i of a half is `scales[half] × value − minimum`.
struct Weights {
    low: mat4x4f,
    high: mat4x4f,
    scales: vec2f,
    minimum: f32,
}

// The same, with an unsigned code in each byte.
struct Codes {
    low: vec4u,
    high: vec4u,
    scales: vec2f,
    minimum: f32,
}

// Each byte goes into the mantissa of a float whose unit it lines up with. That is exact, and on most GPUs
// several times faster than converting an integer.
fn widen_quad(quad: u32, offset: u32) -> vec4f {
    let bytes = vec4u(quad, quad, quad >> 16, quad >> 16) & vec4u(0xff, 0xff00, 0xff, 0xff00);
    let floats = bitcast<vec4f>(bytes | vec4u(0x4b000000, 0x47000000, 0x4b000000, 0x47000000));
    return floats - (vec4f(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f) + f32(offset));
}

fn widen(quads: vec4u, offset: u32) -> mat4x4f {
    return mat4x4f(
        widen_quad(quads.x, offset),
        widen_quad(quads.y, offset),
        widen_quad(quads.z, offset),
        widen_quad(quads.w, offset),
    );
}
