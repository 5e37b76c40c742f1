// The matmul's tiles in workgroup memory, as int8, for the packed dot product (DP4a).
//
// Inputs are quantised as they are loaded. Every 32 share a scale, and each group of eight may halve it up to six
// times. With one scale alone, an outlier would leave the other 31 values too coarse.

struct PackedWeights {
    low: vec4u,
    high: vec4u,
    // The low half's scale, the high half's scale, the low half's min, and the high half's min less that.
    scales_and_mins: vec4f,
}

struct PackedInputs {
    low: vec4u,
    high: vec4u,
    // The quantisation step of each group of eight, as a multiple of `unit`.
    steps: vec4i,
    unit: f32,
    // The sum of all 32 inputs, and of the last 16. The mins multiply these.
    sum: f32,
    high_sum: f32,
}

// [64 row slots]
var<workgroup> weight_tile: array<PackedWeights, 64>;
// [32 tokens]
var<workgroup> input_tile: array<PackedInputs, 32>;

// Subtracts the zero point from every byte. The top bits are set first, so that no byte borrows from the next.
fn to_signed(bytes: vec4u, value_bits: u32, offset: u32) -> vec4u {
    let top_bits = vec4u(0x80808080);
    return select((bytes | top_bits) - offset * 0x01010101, bytes, value_bits == 8) ^ top_bits;
}

fn load_weight_tile(matrix: u32, slot: u32, row: u32, sub_block: u32) {
    var packed = PackedWeights();
    #repeat matrix
    if matrix == $ {
        let codes = codes$(row, sub_block);
        packed = PackedWeights(
            to_signed(codes.low, VALUE_BITS$, OFFSET$),
            to_signed(codes.high, VALUE_BITS$, OFFSET$),
            vec4f(codes.scales, codes.mins.x, codes.mins.y - codes.mins.x),
        );
    }
    #end
    weight_tile[slot] = packed;
}

fn absmax(a: vec4f, b: vec4f) -> f32 {
    let magnitudes = max(abs(a), abs(b));
    return max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
}

fn quantize16(x: mat4x4f, inverse_steps: vec2f) -> vec4u {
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

fn load_input_tile(slot: u32, low: mat4x4f, high: mat4x4f) {
    let magnitudes = vec4f(
        absmax(low[0], low[1]),
        absmax(low[2], low[3]),
        absmax(high[0], high[1]),
        absmax(high[2], high[3]),
    );
    let input_absmax = max(max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w)), 1e-30);
    // Steps are rounded up to a power of two, by carrying any set bit of the mantissa into the exponent.
    let least_steps = clamp(magnitudes * (64.0 / input_absmax), vec4f(1.0), vec4f(64.0));
    let steps = bitcast<vec4f>((bitcast<vec4u>(least_steps) + 0x7fffff) & vec4u(0x7f800000));
    let unit = input_absmax / (127.0 * 64.0);
    let inverse_steps = 1.0 / (steps * unit);
    var x = PackedInputs(
        quantize16(low, inverse_steps.xy),
        quantize16(high, inverse_steps.zw),
        vec4i(steps),
        unit,
        0.0,
        0.0,
    );
    let ones = vec4u(0x01010101);
    let high_sum = dot16(ones, x.high, x.steps.zw);
    let sum = unit * f32(dot16(ones, x.low, x.steps.xy) + high_sum);
    x.high_sum = unit * f32(high_sum);
    // int8 cannot hold NaN or infinity, so the sum propagates it as NaN.
    let is_non_finite = (bitcast<u32>(sum32(low, high)) & 0x7f800000) == 0x7f800000;
    x.sum = bitcast<f32>(bitcast<u32>(sum) | select(0u, 0x7fc00000u, is_non_finite));
    input_tile[slot] = x;
}

fn dot32(w: PackedWeights, x: PackedInputs) -> f32 {
    let halves = vec2f(vec2i(dot16(w.low, x.low, x.steps.xy), dot16(w.high, x.high, x.steps.zw)));
    let sum = dot(halves, w.scales_and_mins.xy) * x.unit - w.scales_and_mins.z * x.sum;
    return select(sum, sum - w.scales_and_mins.w * x.high_sum, ANY_HAS_MIN_PER_HALF);
}

fn four_dots(a: PackedWeights, b: PackedWeights, c: PackedWeights, d: PackedWeights, x: PackedInputs) -> vec4f {
    return vec4f(dot32(a, x), dot32(b, x), dot32(c, x), dot32(d, x));
}

// Adds the tiles' product for four tokens (columns) by four matrix rows.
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
