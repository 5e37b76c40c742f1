// A sum or a gate that no product has absorbed. Grid: 64 quads, row.

// Both [rows][quads].
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < shape.quads {
        let at = id.y * shape.quads + id.x;
        output[at] = select(output[at] + input[at], silu(output[at]) * input[at], shape.is_gated != 0);
    }
}
