// The matmul's tiles as signed bytes, for the packed dot. Inputs get a scale for each part, as on the CPU.

struct Packed {
    low: vec4u,
    high: vec4u,
    // Of weights: two scales and the minimum. Of an input: its scale twice, and minus its sum.
    factors: vec4f,
}

var<workgroup> weight_tile: array<Packed, 64>;
var<workgroup> input_tile: array<Packed, 32>;

// Subtracts the offset from every byte. The top bits are set first, so that no byte borrows from the next.
fn to_signed(quads: vec4u, bits: u32, offset: u32) -> vec4u {
    let tops = vec4u(0x80808080);
    return select((quads | tops) - offset * 0x01010101, quads, bits == 8) ^ tops;
}

fn put_weights(matrix: u32, slot: u32, row: u32, part: u32) {
    var packed = Packed();
    // each matrix
    if matrix == $ {
        let codes = codes$(row, part);
        packed = Packed(
            to_signed(codes.low, BITS$, OFFSET$),
            to_signed(codes.high, BITS$, OFFSET$),
            vec4f(codes.scales, codes.minimum, 0.0),
        );
    }
    // end
    weight_tile[slot] = packed;
}

fn largest(x: mat4x4f) -> vec4f {
    return max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
}

fn to_bytes(x: mat4x4f) -> vec4u {
    return vec4u(
        pack4xI8(vec4i(round(x[0]))),
        pack4xI8(vec4i(round(x[1]))),
        pack4xI8(vec4i(round(x[2]))),
        pack4xI8(vec4i(round(x[3]))),
    );
}

fn dot16(a: vec4u, b: vec4u) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn put_inputs(slot: u32, low: mat4x4f, high: mat4x4f) {
    let sizes = max(largest(low), largest(high));
    let scale = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 1e-30) / 127.0;
    let low_bytes = to_bytes(low * (1.0 / scale));
    let high_bytes = to_bytes(high * (1.0 / scale));
    let sum = dot16(low_bytes, vec4u(0x01010101)) + dot16(high_bytes, vec4u(0x01010101));
    // Bytes cannot hold a value that is not finite, so the sum carries it on.
    let spoiled = (bitcast<u32>(total32(low, high)) & 0x7f800000) == 0x7f800000;
    let minus_sum = bitcast<u32>(-scale * f32(sum)) | select(0u, 0x7fc00000u, spoiled);
    input_tile[slot] = Packed(low_bytes, high_bytes, vec4f(scale, scale, bitcast<f32>(minus_sum), 0.0));
}

fn dot32(w: Packed, x: Packed) -> f32 {
    let halves = vec2f(vec2i(dot16(w.low, x.low), dot16(w.high, x.high)));
    return dot(halves, w.factors.xy) * x.factors.x + w.factors.z * x.factors.z;
}

fn four_dots(a: Packed, b: Packed, c: Packed, d: Packed, x: Packed) -> vec4f {
    return vec4f(dot32(a, x), dot32(b, x), dot32(c, x), dot32(d, x));
}

fn multiply_tiles(sums: mat4x4f, first_slot: u32, first_input: u32) -> mat4x4f {
    let a = weight_tile[first_slot];
    let b = weight_tile[first_slot + 16];
    let c = weight_tile[first_slot + 32];
    let d = weight_tile[first_slot + 48];
    return sums + mat4x4f(
        four_dots(a, b, c, d, input_tile[first_input]),
        four_dots(a, b, c, d, input_tile[first_input + 1]),
        four_dots(a, b, c, d, input_tile[first_input + 2]),
        four_dots(a, b, c, d, input_tile[first_input + 3]),
    );
}
