// Gives an encoder's embeddings to the rows that have them. Part 0 replaces a row, and any other is added to it.
//
// Grid: [columns / 64, rows].

// [rows that have one, parts, columns]
@group(0) @binding(#) var<storage, read> embeddings: array<f32>;
// [rows, stride]
@group(0) @binding(#) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let index = batch_row(id.y).embedding;
    if id.x < params.columns && index != NONE {
        let at = id.y * params.stride + id.x;
        let value = embeddings[(index * params.parts + params.part) * params.columns + id.x];
        output[at] = select(output[at] + value, value, params.part == 0);
    }
}
