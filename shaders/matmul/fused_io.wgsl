// The prologue and epilogue that the matvec and the matmul share: a fused RMSNorm on the input, and a bias, a
// residual add or a gated activation (SwiGLU, GeGLU) on the output. One dispatch multiplies the input by up to
// three matrices, such as Q, K and V.
//
// For MoE, a "token" here is a route: one row of the batch paired with one of its experts. The experts' matrices
// are stacked, with `expert_rows` rows each.

// [tokens, 8 * sub_blocks]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [all vectors' floats / 4] Norm weights and biases. `params` gives their offsets, in floats.
@group(0) @binding(#) var<storage, read> vectors: array<vec4f>;
#if is_moe
// [tokens] The expert, and the bits of its router logit.
@group(0) @binding(#) var<storage, read> routes: array<vec2u>;
#end

// The sum of squares of the inputs that this thread has read. RMSNorm's scale is applied to the dot products
// afterwards, so the norm needs no pass of its own.
var<private> squares: vec4f;

fn read_input(token: u32, vec4_index: u32) -> vec4f {
    var row = token;
    #if is_moe
    row /= params.routes_per_input;
    #end
    var x = input[row * 8 * params.sub_blocks + vec4_index];
    if params.has_norm != 0 {
        squares += x * x;
        x *= vectors[params.norm_weight / 4 + vec4_index];
    }
    return x;
}

fn norm_scale(sum_of_squares: f32) -> f32 {
    return inverseSqrt(sum_of_squares / f32(params.columns) + params.epsilon);
}

// What a workgroup computes: one tile of rows, in matrices `first` to `last`. That is one matrix, or both the gate
// and the up projection.
struct Work {
    first: u32,
    last: u32,
    tile: u32,
}

fn find_work(id: vec3u) -> Work {
    var tile = id.z * params.grid_height + id.y;
    #if is_moe
    // A row below this slice of the matrix wraps around. Outside the slice, the range of matrices is empty.
    let row = routes[id.x].x * params.expert_rows + 16 * tile - params.first_row0;
    if row >= params.rows0 {
        return Work(1, 0, params.rows0);
    }
    tile = row / 16;
    #end
    var work = Work();
    #repeat matrix
    if tile >= params.first_tile$ {
        work = Work(select($u, 0, params.is_gated != 0), $, tile - params.first_tile$);
    }
    #end
    return work;
}

#repeat matrix
// [tokens, output_vec4s$]
@group(0) @binding(#) var<storage, read_write> output$: array<vec4f>;
#end

fn output_vec4_index(row: u32) -> u32 {
    var column = row;
    #if is_moe
    column %= params.expert_rows;
    #end
    return column / 4;
}

// The epilogue for four matrix rows. `gate_sums` are the gate projection's results, if there is a gate.
fn write_output(matrix: u32, token: u32, row: u32, sums: vec4f, gate_sums: vec4f) {
    var value = sums;
    if params.is_gated != 0 {
        value *= activate(gate_sums);
    }
    #repeat matrix
    if matrix == $ && row < params.rows$ {
        let vec4_index = output_vec4_index(params.first_row$ + row);
        let at = token * params.output_vec4s$ + vec4_index;
        if params.bias$ != NONE {
            value += vectors[params.bias$ / 4 + vec4_index];
        }
        if params.adds_residual != 0 {
            value = output$[at] + params.factor * value;
        }
        // The padding must stay zero, since the next matmul reads it.
        output$[at] = select(vec4f(), value, row + vec4u(0, 1, 2, 3) < vec4u(params.rows$));
    }
    #end
}
