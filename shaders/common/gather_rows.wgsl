// Gathers the rows that need logits at the start of a buffer, in place.
//
// Grid: [row_vec4s / 64].

// [rows, row_vec4s]
@group(0) @binding(#) var<storage, read_write> rows: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < params.row_vec4s {
        // One thread moves a whole column in ascending order, so no row is overwritten before it has been read.
        for (var row = 0u; row < batch.count; row++) {
            rows[row * params.row_vec4s + id.x] = rows[batch_row(row).source_row * params.row_vec4s + id.x];
        }
    }
}
