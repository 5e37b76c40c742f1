// Adds an adapter's change to the rows that have that adapter. Grid: 64 quads, row.

// One for each row, before any were dropped.
@group(0) @binding(#) var<storage, read> adapters: array<u32>;
// Both [rows][quads].
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < shape.quads && adapters[batch.rows[id.y].origin] == shape.adapter {
        let at = id.y * shape.quads + id.x;
        output[at] += shape.factor * input[at];
    }
}
