// Depthwise causal 1D convolution, in place, with a kernel of up to four taps. Each thread takes one column
// (channel) through all of a sequence's rows. Its weights are [columns, kernel_size] in `vectors`, oldest first.
//
// Grid: [columns / 64, sequences].

// [rows, stride]
@group(0) @binding(#) var<storage, read_write> rows: array<f32>;
// [states, kernel_size - 1, columns] The last inputs of each sequence, oldest first.
@group(0) @binding(#) var<storage, read_write> states: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.columns {
        return;
    }
    let sequence = sequences[id.y];
    let history = params.kernel_size - 1;
    var conv_weights = vec4f();
    for (var tap = 0u; tap <= history; tap++) {
        conv_weights = vec4f(conv_weights.yzw, vectors[params.conv_weight + id.x * params.kernel_size + tap]);
    }
    var window = vec4f();
    for (var tap = 0u; tap < history && sequence.state_in != NONE; tap++) {
        window = vec4f(window.yzw, states[(sequence.state_in * history + tap) * params.columns + id.x]);
    }
    for (var row = sequence.first; row < sequence.end; row++) {
        window = vec4f(window.yzw, rows[row * params.stride + id.x]);
        rows[row * params.stride + id.x] = dot(window, conv_weights);
    }
    for (var age = 1u; age <= history; age++) {
        states[((sequence.state_out + 1) * history - age) * params.columns + id.x] = window.w;
        window = window.wxyz;
    }
}
