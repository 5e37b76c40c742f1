// Embedding lookup: dequantises one row of a table for each row of the batch. The index is the token, the position,
// the segment or zero, as `by_token`, `by_position` and `by_segment` say.
//
// Grid: [8 * sub_blocks / 64, rows], with a thread for each four columns.

// [outputs] The tokens that the previous batch sampled, for a chained batch.
@group(0) @binding(#) var<storage, read> sampled_tokens: array<u32>;
// [rows, 8 * sub_blocks]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    load_levels(thread);
    let source = batch_row(id.y);
    var token = source.token;
    if batch.chain_index != 0 {
        token = sampled_tokens[token];
    }
    let position = source.position - min(source.position, params.first_position);
    token = params.by_token * token + params.by_position * position + params.by_segment * source.segment;
    // A large table is split over several dispatches. An index below this slice wraps around, and fails the bound.
    let row = token - params.first_row;
    if id.x < 8 * params.sub_blocks && row < params.rows {
        let panel = row / 4 * params.panel_vec4s;
        let weights = dequantize(panel, id.x / 8, id.x % 8);
        let component = row % 4;
        output[id.y * 8 * params.sub_blocks + id.x] = row_factors(panel)[component]
            * vec4f(weights[0][component], weights[1][component], weights[2][component], weights[3][component]);
    }
}
