// MoE combine: sums the outputs of each row's experts, with the router's weights.
//
// Grid: [row_vec4s / 64, rows].

// [rows, top_k] The expert, and the bits of its weight.
@group(0) @binding(#) var<storage, read> routes: array<vec2u>;
// [rows, top_k, row_vec4s] The experts' outputs.
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [rows, row_vec4s]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.row_vec4s {
        return;
    }
    let first = id.y * params.top_k;
    var sum = vec4f();
    var total = 0.0;
    for (var route = first; route < first + params.top_k; route++) {
        let weight = bitcast<f32>(routes[route].y);
        sum += weight * input[route * params.row_vec4s + id.x];
        total += weight;
    }
    output[id.y * params.row_vec4s + id.x] = sum / select(1.0, total, params.renormalises != 0);
}
