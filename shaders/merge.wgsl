// Joins the spans of decode's attention. Grid: head, row.

// [rows][heads][spans][size + 2], as attention writes it.
@group(0) @binding(#) var<storage, read> partials: array<f32>;
// [rows][query_stride]
@group(0) @binding(#) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = (id.y * shape.heads + id.x) * batch.spans * (shape.size + 2);
    let end = start + batch.spans * (shape.size + 2);
    var highest = partials[start + shape.size];
    for (var at = start; at < end; at += shape.size + 2) {
        highest = max(highest, partials[at + shape.size]);
    }
    for (var dimension = thread; dimension < shape.size; dimension += 64) {
        var sum_and_weight = vec2f();
        for (var at = start; at < end; at += shape.size + 2) {
            let fade = exp(partials[at + shape.size] - highest);
            sum_and_weight += fade * vec2f(partials[at + dimension], partials[at + shape.size + 1]);
        }
        output[id.y * shape.query_stride + id.x * shape.size + dimension] = sum_and_weight.x / sum_and_weight.y;
    }
}
