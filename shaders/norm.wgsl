// A norm that no product has absorbed. Grid: row.

const THREADS = 64u;

// [rows][quads]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [quads]
@group(0) @binding(#) var<storage, read> gains: array<vec4f>;
// [rows][quads]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(group: Group, @builtin(local_invocation_index) thread: u32) {
    let start = group.id.x * shape.quads;
    var squares = vec4f();
    for (var quad = thread; quad < shape.quads; quad += THREADS) {
        squares += input[start + quad] * input[start + quad];
    }
    let scale = inverseSqrt(total(reduce(group, thread, squares, THREADS, false)) / f32(shape.columns) + shape.epsilon);
    for (var quad = thread; quad < shape.quads; quad += THREADS) {
        output[start + quad] = input[start + quad] * scale * gains[quad];
    }
}
