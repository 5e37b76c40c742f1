// The two ends of a product, which the matvec and the matmul share: a norm before it, and a sum or a gate after.

// [rows][8 × parts]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [8 × parts]
@group(0) @binding(#) var<storage, read> gains: array<vec4f>;

// Of what this thread has read. A norm's divisor is applied to the sums, so it needs no pass of its own.
var<private> squares: vec4f;

fn read_input(token: u32, quad: u32) -> vec4f {
    var x = input[token * 8 * shape.parts + quad];
    if shape.has_norm != 0 {
        squares += x * x;
        x *= gains[quad];
    }
    return x;
}

fn norm_scale(sum_of_squares: f32) -> f32 {
    return inverseSqrt(sum_of_squares / f32(shape.columns) + shape.epsilon);
}

// What a workgroup multiplies: a panel of one matrix, or for a gate the same panel of two.
struct Share {
    first: u32,
    last: u32,
    panel: u32,
}

fn find_share(id: vec3u) -> Share {
    let panel = id.z * shape.grid_height + id.y;
    var share = Share();
    // each matrix
    if panel >= shape.first_panel$ {
        share = Share(select($u, 0, shape.is_gated != 0), $, panel - shape.first_panel$);
    }
    // end
    return share;
}

// each matrix
// [rows][output_size]
@group(0) @binding(#) var<storage, read_write> output$: array<vec4f>;
// end

// Finishes four rows. For a gate, `before` holds their sums from the first matrix.
fn write(matrix: u32, token: u32, row: u32, sums: vec4f, before: vec4f) {
    var value = sums;
    if shape.is_gated != 0 {
        value *= silu(before);
    }
    // each matrix
    if matrix == $ && row < shape.rows$ {
        let at = token * shape.output_size$ + (shape.first_row$ + row) / 4;
        if shape.is_added != 0 {
            value += output$[at];
        }
        // Padding stays zero, since the next product reads it.
        output$[at] = select(vec4f(), value, row + vec4u(0, 1, 2, 3) < vec4u(shape.rows$));
    }
    // end
}
