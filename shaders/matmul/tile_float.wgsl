// The matmul's tiles in workgroup memory, as floats. `TileFloat` is f32, or f16 to halve the weights' traffic.
// Weights are stored without their scales, so f16 holds them exactly. Inputs stay f32, since they can exceed f16's
// range.

// [8 vec4s of columns, 64 row slots]
var<workgroup> weight_tile: array<vec4<TileFloat>, 8 * 64>;
// [8 vec4s of columns, 32 tokens]
var<workgroup> input_tile: array<vec4f, 8 * 32>;
// [4, 64 row slots] The low half's scale, the high half's scale, the low half's min, and the high half's min less
// that.
var<workgroup> scales_and_mins: array<f32, 4 * 64>;
// [2, 32 tokens] The sum of all 32 inputs, and of the last 16. The mins multiply these.
var<workgroup> input_sums: array<f32, 2 * 32>;

fn store_weights16(at: u32, values: mat4x4f) {
    weight_tile[at] = vec4<TileFloat>(values[0]);
    weight_tile[at + 64] = vec4<TileFloat>(values[1]);
    weight_tile[at + 128] = vec4<TileFloat>(values[2]);
    weight_tile[at + 192] = vec4<TileFloat>(values[3]);
}

fn load_weight_tile(matrix: u32, slot: u32, row: u32, sub_block: u32) {
    var weights = Weights();
    #repeat matrix
    if matrix == $ {
        weights = weights$(row, sub_block);
    }
    #end
    store_weights16(slot, weights.low);
    store_weights16(slot + 256, weights.high);
    scales_and_mins[slot] = weights.scales.x;
    scales_and_mins[slot + 64] = weights.scales.y;
    scales_and_mins[slot + 128] = weights.mins.x;
    if ANY_HAS_MIN_PER_HALF {
        scales_and_mins[slot + 192] = weights.mins.y - weights.mins.x;
    }
}

fn read_scales_or_mins(at: u32) -> vec4f {
    return vec4f(scales_and_mins[at], scales_and_mins[at + 16], scales_and_mins[at + 32], scales_and_mins[at + 48]);
}

fn store_inputs16(at: u32, values: mat4x4f) {
    input_tile[at] = values[0];
    input_tile[at + 32] = values[1];
    input_tile[at + 64] = values[2];
    input_tile[at + 96] = values[3];
}

fn load_input_tile(slot: u32, low: mat4x4f, high: mat4x4f) {
    store_inputs16(slot, low);
    store_inputs16(slot + 128, high);
    input_sums[slot] = sum32(low, high);
    if ANY_HAS_MIN_PER_HALF {
        input_sums[slot + 32] = sum16(high);
    }
}

fn multiply_add(sums: vec4f, columns: mat4x4f, x: vec4f) -> vec4f {
    return sums + columns[0] * x.x + columns[1] * x.y + columns[2] * x.z + columns[3] * x.w;
}

fn multiply_half(half: u32, first_slot: u32, first_input: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var vec4_index = 4 * half; vec4_index < 4 * half + 4; vec4_index++) {
        let w = vec4_index * 64 + first_slot;
        let x = vec4_index * 32 + first_input;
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

fn min_terms(first_min: u32, first_sum: u32) -> mat4x4f {
    let mins = read_scales_or_mins(first_min);
    return mat4x4f(
        mins * input_sums[first_sum],
        mins * input_sums[first_sum + 1],
        mins * input_sums[first_sum + 2],
        mins * input_sums[first_sum + 3],
    );
}

// Adds the tiles' product for four tokens (columns) by four matrix rows.
fn multiply_tiles(start: mat4x4f, first_slot: u32, first_input: u32) -> mat4x4f {
    var sums = start;
    for (var half = 0u; half < 2; half++) {
        let unscaled = multiply_half(half, first_slot, first_input);
        let scales = read_scales_or_mins(64 * half + first_slot);
        sums += mat4x4f(unscaled[0] * scales, unscaled[1] * scales, unscaled[2] * scales, unscaled[3] * scales);
    }
    if ANY_HAS_MIN {
        sums -= min_terms(128 + first_slot, first_input);
    }
    if ANY_HAS_MIN_PER_HALF {
        sums -= min_terms(192 + first_slot, 32 + first_input);
    }
    return sums;
}
