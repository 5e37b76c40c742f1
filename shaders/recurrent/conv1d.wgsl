// Depthwise 1D convolution, with a kernel of up to four taps. Each thread takes one column (channel) through all
// of a sequence's rows. Its weights are [columns, kernel_size] in `vectors`, oldest first; a token shift stores
// only the first. A centred convolution is a causal one whose results come `delay` rows late.
//
// Grid: [columns / 64, sequences].

#if has_input
// [rows, stride] Without this binding, the convolution works in place.
@group(0) @binding(#) var<storage, read> input: array<f32>;
#end
// [rows, stride]
@group(0) @binding(#) var<storage, read_write> output: array<f32>;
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
    if params.is_token_shift != 0 {
        let previous = vectors[params.conv_weight + id.x];
        conv_weights = vec4f(0.0, 0.0, previous, 1.0 - previous);
    } else {
        for (var tap = 0u; tap <= history; tap++) {
            conv_weights = vec4f(conv_weights.yzw, vectors[params.conv_weight + id.x * params.kernel_size + tap]);
        }
    }
    let bias = vector_or(params.bias, id.x, 0.0);
    var window = vec4f();
    for (var tap = 0u; tap < history && sequence.state_in != NONE; tap++) {
        window = vec4f(window.yzw, states[(sequence.state_in * history + tap) * params.columns + id.x]);
    }
    for (var row = sequence.first; row < sequence.end + params.delay; row++) {
        var value = 0.0;
        if row < sequence.end {
            #if has_input
            value = input[row * params.stride + id.x];
            #else
            value = output[row * params.stride + id.x];
            #end
        }
        window = vec4f(window.yzw, value);
        if row >= sequence.first + params.delay {
            output[(row - params.delay) * params.stride + id.x] = dot(window, conv_weights) + bias;
        }
    }
    for (var age = 1u; age <= history; age++) {
        states[((sequence.state_out + 1) * history - age) * params.columns + id.x] = window.w;
        window = window.wxyz;
    }
}
