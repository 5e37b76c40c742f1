// The two ends of a product, which the matvec and the matmul share: a norm before it, and a bias, a sum or a gate
// after. For experts, each of the "rows" is one row of the batch with one of its experts.

// [rows][8 × parts]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// Gains and biases.
@group(0) @binding(#) var<storage, read> vectors: array<vec4f>;
// each routes
// [rows] The expert comes first.
@group(0) @binding(#) var<storage, read> routes: array<vec2u>;
// end

// Of what this thread has read. A norm's divisor is applied to the sums, so it needs no pass of its own.
var<private> squares: vec4f;

fn read_input(token: u32, quad: u32) -> vec4f {
    var row = token;
    // each routes
    row /= shape.routes_per_input;
    // end
    var x = input[row * 8 * shape.parts + quad];
    if shape.has_norm != 0 {
        squares += x * x;
        x *= vectors[shape.gains / 4 + quad];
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
    var panel = id.z * shape.grid_height + id.y;
    // each routes
    // An expert before this slice of the matrix wraps around. For one outside it, there is nothing to do.
    let row = routes[id.x].x * shape.expert_rows + 16 * panel - shape.first_row0;
    if row >= shape.rows0 {
        return Share(1, 0, shape.rows0);
    }
    panel = row / 16;
    // end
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

fn output_quad(row: u32) -> u32 {
    var column = row;
    // each routes
    column %= shape.expert_rows;
    // end
    return column / 4;
}

// Finishes four rows. For a gate, `before` holds their sums from the first matrix.
fn write(matrix: u32, token: u32, row: u32, sums: vec4f, before: vec4f) {
    var value = sums;
    if shape.is_gated != 0 {
        value *= activate(before);
    }
    // each matrix
    if matrix == $ && row < shape.rows$ {
        let quad = output_quad(shape.first_row$ + row);
        let at = token * shape.output_size$ + quad;
        if shape.bias$ != ABSENT {
            value += vectors[shape.bias$ / 4 + quad];
        }
        if shape.is_added != 0 {
            value = output$[at] + shape.factor * value;
        }
        // Padding stays zero, since the next product reads it.
        output$[at] = select(vec4f(), value, row + vec4u(0, 1, 2, 3) < vec4u(shape.rows$));
    }
    // end
}
