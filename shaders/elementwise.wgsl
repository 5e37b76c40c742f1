// An activation, a sum or a scaling that no product has absorbed. Grid: 64 quads, row.

const ALONE = 0u;
const TIMES_INPUT = 1u;
const PLUS_INPUT = 2u;
const TIMES_ONE_VALUE = 3u;

// [rows][input_quads]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [rows][quads]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.quads {
        return;
    }
    let at = id.y * shape.quads + id.x;
    let other = id.y * shape.input_quads + shape.first_quad + id.x;
    var value = output[at];
    switch shape.mode {
        case TIMES_INPUT: {
            value = activate(value) * input[other];
        }
        case PLUS_INPUT: {
            value += shape.factor * input[other];
        }
        case TIMES_ONE_VALUE: {
            value *= input[shape.first_quad].x;
        }
        case ALONE, default: {
            value = activate(value);
        }
    }
    output[at] = select(vec4f(), value, 4 * id.x + vec4u(0, 1, 2, 3) < vec4u(shape.columns));
}
