// Moves the rows that are kept to the top of a buffer. Grid: 64 quads.

// [rows][quads]
@group(0) @binding(#) var<storage, read_write> rows: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < shape.quads {
        // One thread has a whole column, and goes in order, so no row is overwritten before it has moved.
        for (var row = 0u; row < batch.count; row++) {
            rows[row * shape.quads + id.x] = rows[batch.rows[row].origin * shape.quads + id.x];
        }
    }
}
