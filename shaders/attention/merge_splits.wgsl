// Combines the splits of decode's flash attention, by rescaling each to the maximum score of them all.
//
// Grid: [query_heads, rows].

// [rows, query_heads, kv_splits, head_size + 2] A split's unnormalised output, then its maximum score and its sum
// of exponentials.
@group(0) @binding(#) var<storage, read> partials: array<f32>;
// [rows, query_stride] Each row holds [query_heads, head_size].
@group(0) @binding(#) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = (id.y * params.query_heads + id.x) * kv_splits() * (params.head_size + 2);
    let end = start + kv_splits() * (params.head_size + 2);
    var max_score = partials[start + params.head_size];
    for (var at = start; at < end; at += params.head_size + 2) {
        max_score = max(max_score, partials[at + params.head_size]);
    }
    for (var dimension = thread; dimension < params.head_size; dimension += 64) {
        var value_and_exp_sum = vec2f();
        for (var at = start; at < end; at += params.head_size + 2) {
            let rescale = exp(partials[at + params.head_size] - max_score);
            value_and_exp_sum += rescale * vec2f(partials[at + dimension], partials[at + params.head_size + 1]);
        }
        output[id.y * params.query_stride + id.x * params.head_size + dimension] =
            value_and_exp_sum.x / value_and_exp_sum.y;
    }
}
