// A norm that nothing has absorbed, and perhaps the sum after it. Grid: run of `size` values, row.

const THREADS = 128u;

// Both [rows][stride]. Without an input, it works in place.
// each input
@group(0) @binding(#) var<storage, read> input: array<f32>;
// end
@group(0) @binding(#) var<storage, read_write> output: array<f32>;

fn source(at: u32) -> f32 {
    var value = output[at];
    // each input
    value = input[at];
    // end
    return value;
}

// The means of the values less `centre`, and of their squares.
fn means(group: Group, thread: u32, start: u32, centre: f32) -> vec4f {
    var sums = vec4f();
    for (var index = thread; index < shape.size; index += THREADS) {
        let x = source(start + index) - centre;
        sums += vec4f(x, x * x, 0.0, 0.0);
    }
    return reduce(group, thread, sums, THREADS, false) / f32(shape.size);
}

@compute @workgroup_size(THREADS)
fn main(group: Group, @builtin(local_invocation_index) thread: u32) {
    let start = group.id.y * shape.stride + group.id.x * shape.size;
    var centre = 0.0;
    if shape.is_centred != 0 {
        centre = means(group, thread, start, 0.0).x;
    }
    let scale = inverseSqrt(means(group, thread, start, centre).y + shape.epsilon);
    for (var index = thread; index < shape.size; index += THREADS) {
        var value = (source(start + index) - centre) * scale * vector_or(shape.gains, index, 1.0);
        value += vector_or(shape.bias, index, 0.0);
        if shape.is_added != 0 {
            value = output[start + index] + shape.factor * value;
        }
        output[start + index] = value;
    }
}
