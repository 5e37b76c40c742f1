// The matmul's tiles as floats. `Stored` is f32, or f16 to halve the weights' traffic. Weights are stored
// without their scales, so f16 holds them exactly. Inputs can pass its range.

// [quad][row slot]
var<workgroup> weight_tile: array<vec4<Stored>, 8 * 64>;
// [quad][input]
var<workgroup> input_tile: array<vec4f, 8 * 32>;
// [4][row slot] The scale of each half, the minimum, and how much greater that of the high half is.
var<workgroup> factors: array<f32, 4 * 64>;
// [2][input] Of the part, and of its high half.
var<workgroup> input_sums: array<f32, 2 * 32>;

fn put_sixteen_weights(at: u32, values: mat4x4f) {
    weight_tile[at] = vec4<Stored>(values[0]);
    weight_tile[at + 64] = vec4<Stored>(values[1]);
    weight_tile[at + 128] = vec4<Stored>(values[2]);
    weight_tile[at + 192] = vec4<Stored>(values[3]);
}

fn put_weights(matrix: u32, slot: u32, row: u32, part: u32) {
    var weights = Weights();
    // each matrix
    if matrix == $ {
        weights = weights$(row, part);
    }
    // end
    put_sixteen_weights(slot, weights.low);
    put_sixteen_weights(slot + 256, weights.high);
    factors[slot] = weights.scales.x;
    factors[slot + 64] = weights.scales.y;
    factors[slot + 128] = weights.minima.x;
    if SPLITS_ANY_MIN {
        factors[slot + 192] = weights.minima.y - weights.minima.x;
    }
}

fn four_factors(at: u32) -> vec4f {
    return vec4f(factors[at], factors[at + 16], factors[at + 32], factors[at + 48]);
}

fn put_sixteen_inputs(at: u32, values: mat4x4f) {
    input_tile[at] = values[0];
    input_tile[at + 32] = values[1];
    input_tile[at + 64] = values[2];
    input_tile[at + 96] = values[3];
}

fn put_inputs(slot: u32, low: mat4x4f, high: mat4x4f) {
    put_sixteen_inputs(slot, low);
    put_sixteen_inputs(slot + 128, high);
    input_sums[slot] = total32(low, high);
    if SPLITS_ANY_MIN {
        input_sums[slot + 32] = total16(high);
    }
}

fn multiply_add(sums: vec4f, columns: mat4x4f, x: vec4f) -> vec4f {
    return sums + columns[0] * x.x + columns[1] * x.y + columns[2] * x.z + columns[3] * x.w;
}

fn multiply_half(half: u32, first_slot: u32, first_input: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var quad = 4 * half; quad < 4 * half + 4; quad++) {
        let w = quad * 64 + first_slot;
        let x = quad * 32 + first_input;
        let columns = transpose(mat4x4f(
            vec4f(weight_tile[w]),
            vec4f(weight_tile[w + 16]),
            vec4f(weight_tile[w + 32]),
            vec4f(weight_tile[w + 48]),
        ));
        sums = mat4x4f(
            multiply_add(sums[0], columns, input_tile[x]),
            multiply_add(sums[1], columns, input_tile[x + 1]),
            multiply_add(sums[2], columns, input_tile[x + 2]),
            multiply_add(sums[3], columns, input_tile[x + 3]),
        );
    }
    return sums;
}

fn minimum_terms(first_factor: u32, first_sum: u32) -> mat4x4f {
    let minima = four_factors(first_factor);
    return mat4x4f(
        minima * input_sums[first_sum],
        minima * input_sums[first_sum + 1],
        minima * input_sums[first_sum + 2],
        minima * input_sums[first_sum + 3],
    );
}

fn multiply_tiles(start: mat4x4f, first_slot: u32, first_input: u32) -> mat4x4f {
    var sums = start;
    for (var half = 0u; half < 2; half++) {
        let raw = multiply_half(half, first_slot, first_input);
        let scales = four_factors(64 * half + first_slot);
        sums += mat4x4f(raw[0] * scales, raw[1] * scales, raw[2] * scales, raw[3] * scales);
    }
    if HAS_ANY_MIN {
        sums -= minimum_terms(128 + first_slot, first_input);
    }
    if SPLITS_ANY_MIN {
        sums -= minimum_terms(192 + first_slot, 32 + first_input);
    }
    return sums;
}
