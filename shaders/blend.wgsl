// Sums the outputs of a row's experts, by the softmax of their scores. Grid: 64 quads, row.

// [rows][used], as the routing writes it.
@group(0) @binding(#) var<storage, read> routes: array<vec2u>;
// [rows][used][quads]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [rows][quads]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.quads {
        return;
    }
    let first = id.y * shape.used;
    var sum = vec4f();
    var weight = 0.0;
    for (var route = first; route < first + shape.used; route++) {
        let share = exp(bitcast<f32>(routes[route].y) - bitcast<f32>(routes[first].y));
        sum += share * input[route * shape.quads + id.x];
        weight += share;
    }
    output[id.y * shape.quads + id.x] = sum / weight;
}
