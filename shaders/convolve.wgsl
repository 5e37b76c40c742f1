// A convolution of up to four taps, in place. A thread walks down one column. Grid: 64 columns, sequence.

// [rows][stride]
@group(0) @binding(#) var<storage, read_write> rows: array<f32>;
// [states][taps − 1][columns] Oldest first.
@group(0) @binding(#) var<storage, read_write> states: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.columns {
        return;
    }
    let run = runs[id.y];
    let earlier = shape.tap_count - 1;
    var taps = vec4f();
    for (var tap = 0u; tap <= earlier; tap++) {
        taps = vec4f(taps.yzw, vectors[shape.taps + id.x * shape.tap_count + tap]);
    }
    var recent = vec4f();
    for (var tap = 0u; tap < earlier && run.before != ABSENT; tap++) {
        recent = vec4f(recent.yzw, states[(run.before * earlier + tap) * shape.columns + id.x]);
    }
    for (var row = run.first; row < run.end; row++) {
        recent = vec4f(recent.yzw, rows[row * shape.stride + id.x]);
        rows[row * shape.stride + id.x] = dot(recent, taps);
    }
    for (var age = 1u; age <= earlier; age++) {
        states[((run.after + 1) * earlier - age) * shape.columns + id.x] = recent.w;
        recent = recent.wxyz;
    }
}
