// Copies each token's row of a table. Grid: 64 parts, row.

// [outputs] What the batch before chose.
@group(0) @binding(#) var<storage, read> chosen: array<u32>;
// [rows][2 × parts]
@group(0) @binding(#) var<storage, read_write> output: array<mat4x4f>;

fn scaled(values: mat4x4f, scale: f32, minimum: f32) -> mat4x4f {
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
        token = chosen[token];
    }
    token = shape.by_token * token + shape.by_position * batch.rows[id.y].position;
    // A token before this slice of the table wraps around, to far past it.
    let row = token - shape.first_row0;
    if id.x < shape.parts && row < shape.rows0 {
        let weights = weights0(row, id.x);
        let at = 2 * (id.y * shape.parts + id.x);
        output[at] = scaled(weights.low, weights.scales.x, weights.minima.x);
        output[at + 1] = scaled(weights.high, weights.scales.y, weights.minima.y);
    }
}
