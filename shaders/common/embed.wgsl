// Embedding lookup: dequantises one row of a table for each row of the batch. The index is the token, the position
// or zero, as `by_token` and `by_position` say.
//
// Grid: [sub_blocks / 64, rows].

// [outputs] The tokens that the previous batch sampled, for a chained batch.
@group(0) @binding(#) var<storage, read> sampled_tokens: array<u32>;
// [rows, 2 * sub_blocks] 16 floats each.
@group(0) @binding(#) var<storage, read_write> output: array<mat4x4f>;

fn dequantize(values: mat4x4f, scale: f32, minimum: f32) -> mat4x4f {
    return mat4x4f(
        values[0] * scale - minimum,
        values[1] * scale - minimum,
        values[2] * scale - minimum,
        values[3] * scale - minimum,
    );
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    var token = batch.rows[id.y].token;
    if batch.is_chained != 0 {
        token = sampled_tokens[token];
    }
    token = params.by_token * token + params.by_position * batch.rows[id.y].position;
    // A large table is split over several dispatches. An index below this slice wraps around, and fails the bound.
    let row = token - params.first_row0;
    if id.x < params.sub_blocks && row < params.rows0 {
        let weights = weights0(row, id.x);
        let at = 2 * (id.y * params.sub_blocks + id.x);
        output[at] = dequantize(weights.low, weights.scales.x, weights.mins.x);
        output[at + 1] = dequantize(weights.high, weights.scales.y, weights.mins.y);
    }
}
