// What every format unpacks to: a part, which is 32 consecutive weights of a row.

// Weight i of a half is `scales[half] × value − minima[half]`.
struct Weights {
    low: mat4x4f,
    high: mat4x4f,
    scales: vec2f,
    minima: vec2f,
}

// The same, with an unsigned value in each byte.
struct Codes {
    low: vec4u,
    high: vec4u,
    scales: vec2f,
    minima: vec2f,
}

// Whether any of the shader's matrices has a minimum for each half.
const SPLITS_ANY_MIN = false
    // each matrix
    || SPLITS_MIN$
    // end
;

fn total16(x: mat4x4f) -> f32 {
    return total((x[0] + x[1]) + (x[2] + x[3]));
}

// Fills each byte with one of its bits.
fn byte_masks(quads: vec4u, bit: u32) -> vec4u {
    return ((quads >> vec4u(bit)) & vec4u(0x01010101)) * 0xff;
}

fn choose(masks: vec4u, unset: vec4u, chosen: vec4u) -> vec4u {
    return unset ^ (masks & (unset ^ chosen));
}

// One of a word's bytes, by the two lowest bits of each code.
fn choose_byte(word: u32, ones: vec4u, twos: vec4u) -> vec4u {
    let bytes = ((vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(0xff)) * 0x01010101;
    return choose(twos, choose(ones, bytes.xxxx, bytes.yyyy), choose(ones, bytes.zzzz, bytes.wwww));
}

// Replaces each code with that byte of the table. WGSL has no shuffle of bytes, and an index would cost a read of
// memory for each weight, so this is a tree of choices that takes four codes at a time.
fn look_up(table: vec4u, bits: u32, quads: vec4u) -> vec4u {
    let ones = byte_masks(quads, 0);
    let twos = byte_masks(quads, 1);
    let fours = byte_masks(quads, 2);
    let first = choose(fours, choose_byte(table.x, ones, twos), choose_byte(table.y, ones, twos));
    if bits == 3 {
        return first;
    }
    let second = choose(fours, choose_byte(table.z, ones, twos), choose_byte(table.w, ones, twos));
    return choose(byte_masks(quads, 3), first, second);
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
