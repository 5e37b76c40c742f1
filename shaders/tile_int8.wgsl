// The matmul's tiles as signed bytes, for the packed dot.
//
// An input has a scale for each part, and each eight values may halve it up to six times. With the scale alone, one
// large value leaves the other 31 too coarse.

struct Packed {
    low: vec4u,
    high: vec4u,
    // Two scales, the minimum, and how much greater that of the high half is.
    factors: vec4f,
}

struct Inputs {
    low: vec4u,
    high: vec4u,
    // The step of each eight, in units.
    steps: vec4i,
    unit: f32,
    sum: f32,
    high_sum: f32,
}

var<workgroup> weight_tile: array<Packed, 64>;
var<workgroup> input_tile: array<Inputs, 32>;

// Subtracts the offset from every byte. The top bits are set first, so that no byte borrows from the next.
fn to_signed(quads: vec4u, width: u32, offset: u32) -> vec4u {
    let tops = vec4u(0x80808080);
    return select((quads | tops) - offset * 0x01010101, quads, width == 8) ^ tops;
}

fn put_weights(matrix: u32, slot: u32, row: u32, part: u32) {
    var packed = Packed();
    // each matrix
    if matrix == $ {
        let codes = codes$(row, part);
        packed = Packed(
            to_signed(codes.low, WIDTH$, OFFSET$),
            to_signed(codes.high, WIDTH$, OFFSET$),
            vec4f(codes.scales, codes.minima.x, codes.minima.y - codes.minima.x),
        );
    }
    // end
    weight_tile[slot] = packed;
}

fn largest(a: vec4f, b: vec4f) -> f32 {
    let sizes = max(abs(a), abs(b));
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

fn to_bytes(x: mat4x4f, inverse_steps: vec2f) -> vec4u {
    return vec4u(
        pack4xI8(vec4i(round(x[0] * inverse_steps.x))),
        pack4xI8(vec4i(round(x[1] * inverse_steps.x))),
        pack4xI8(vec4i(round(x[2] * inverse_steps.y))),
        pack4xI8(vec4i(round(x[3] * inverse_steps.y))),
    );
}

fn dot16(w: vec4u, x: vec4u, steps: vec2i) -> i32 {
    return (dot4I8Packed(w.x, x.x) + dot4I8Packed(w.y, x.y)) * steps.x
        + (dot4I8Packed(w.z, x.z) + dot4I8Packed(w.w, x.w)) * steps.y;
}

fn put_inputs(slot: u32, low: mat4x4f, high: mat4x4f) {
    let sizes = vec4f(
        largest(low[0], low[1]),
        largest(low[2], low[3]),
        largest(high[0], high[1]),
        largest(high[2], high[3]),
    );
    let top = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 1e-30);
    // Rounded up to a power of two, by carrying any bit of the mantissa into the exponent.
    let least_steps = clamp(sizes * (64.0 / top), vec4f(1.0), vec4f(64.0));
    let steps = bitcast<vec4f>((bitcast<vec4u>(least_steps) + 0x7fffff) & vec4u(0x7f800000));
    let unit = top / (127.0 * 64.0);
    let inverse_steps = 1.0 / (steps * unit);
    var x = Inputs(to_bytes(low, inverse_steps.xy), to_bytes(high, inverse_steps.zw), vec4i(steps), unit, 0.0, 0.0);
    let ones = vec4u(0x01010101);
    let high_sum = dot16(ones, x.high, x.steps.zw);
    let sum = unit * f32(dot16(ones, x.low, x.steps.xy) + high_sum);
    x.high_sum = unit * f32(high_sum);
    // Bytes cannot hold a value that is not finite, so the sum carries it on.
    let is_spoiled = (bitcast<u32>(total32(low, high)) & 0x7f800000) == 0x7f800000;
    x.sum = bitcast<f32>(bitcast<u32>(sum) | select(0u, 0x7fc00000u, is_spoiled));
    input_tile[slot] = x;
}

fn dot32(w: Packed, x: Inputs) -> f32 {
    let halves = vec2f(vec2i(dot16(w.low, x.low, x.steps.xy), dot16(w.high, x.high, x.steps.zw)));
    let sum = dot(halves, w.factors.xy) * x.unit - w.factors.z * x.sum;
    return select(sum, sum - w.factors.w * x.high_sum, SPLITS_ANY_MIN);
}

fn four_dots(a: Packed, b: Packed, c: Packed, d: Packed, x: Inputs) -> vec4f {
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
