// RMSNorm or LayerNorm, where it was not fused into another kernel. It can add its result to the residual stream.
// Each `norm_size` values of a row (the whole row, or one head) are normalised on their own. `weight_stride`
// is 0 if they all have the same weight.
//
// Grid: [width / norm_size, rows].

const THREADS = 128u;

#if has_input
// [rows, stride] Without this binding, the norm works in place.
@group(0) @binding(#) var<storage, read> input: array<f32>;
#end
// [rows, stride]
@group(0) @binding(#) var<storage, read_write> output: array<f32>;

fn read_input(at: u32) -> f32 {
    var value = output[at];
    #if has_input
    value = input[at];
    #end
    return value;
}

// The means of (x - mean) and of its square, in x and y.
fn moments(group: Workgroup, thread: u32, start: u32, mean: f32) -> vec4f {
    var sums = vec4f();
    for (var index = thread; index < params.norm_size; index += THREADS) {
        let x = read_input(start + index) - mean;
        sums += vec4f(x, x * x, 0.0, 0.0);
    }
    return reduce(group, thread, sums, THREADS, false) / f32(params.norm_size);
}

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let start = group.id.y * params.stride + group.id.x * params.norm_size;
    var mean = 0.0;
    if params.is_layer_norm != 0 {
        mean = moments(group, thread, start, 0.0).x;
    }
    let scale = inverseSqrt(moments(group, thread, start, mean).y + params.epsilon);
    for (var index = thread; index < params.norm_size; index += THREADS) {
        let channel = group.id.x * params.weight_stride + index;
        var value = (read_input(start + index) - mean) * scale * vector_or(params.norm_weight, channel, 1.0);
        value += vector_or(params.bias, channel, 0.0);
        if params.adds_residual != 0 {
            value = output[start + index] + params.factor * value;
        }
        output[start + index] = value;
    }
}
