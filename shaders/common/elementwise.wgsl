// Elementwise operations that were not fused into a matmul: an activation (gated or not), an add, a scaling or a
// clamp.
//
// Grid: [row_vec4s / 64, rows].

// The values of `params.op`.
const ACTIVATE = 0u;
const ACTIVATE_MUL = 1u;
const ADD_SCALED = 2u;
const MUL_SCALAR = 3u;
const CLAMP = 4u;
const CLAMP_INPUT = 5u;

// [rows, input_vec4s] The second operand, from column 4 * first_vec4 on. For MUL_SCALAR, the model's vectors.
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [rows, row_vec4s] The first operand, updated in place.
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.row_vec4s {
        return;
    }
    let at = id.y * params.row_vec4s + id.x;
    let other = id.y * params.input_vec4s + params.first_vec4 + id.x;
    var value = output[at];
    switch params.op {
        case ACTIVATE_MUL: {
            value = activate(value) * input[other];
        }
        case ADD_SCALED: {
            value += params.factor * input[other];
        }
        case MUL_SCALAR: {
            value *= input[params.first_vec4].x;
            if params.bias != NONE {
                value += input[params.bias / 4 + id.x];
            }
        }
        case CLAMP, CLAMP_INPUT: {
            if params.op == CLAMP_INPUT {
                value = input[other];
            }
            value = min(max(value, vec4f(vectors[params.low])), vec4f(vectors[params.high]));
        }
        case ACTIVATE, default: {
            value = activate(value);
        }
    }
    // The padding must stay zero, since a matmul reads it.
    output[at] = select(vec4f(), value, 4 * id.x + vec4u(0, 1, 2, 3) < vec4u(params.columns));
}
