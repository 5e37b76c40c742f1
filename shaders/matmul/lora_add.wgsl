// LoRA: adds the scaled low-rank update to the output, in the rows whose sequence uses this adapter.
//
// Grid: [row_vec4s / 64, rows].

// [rows of the whole batch] Indexed by `source_row`.
@group(0) @binding(#) var<storage, read> adapter_ids: array<u32>;
// [rows, row_vec4s] The update, B(Ax).
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [rows, row_vec4s] The base matrix's output.
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < params.row_vec4s && adapter_ids[batch_row(id.y).source_row] == params.adapter {
        let at = id.y * params.row_vec4s + id.x;
        output[at] += params.factor * input[at];
    }
}
