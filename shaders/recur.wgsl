// The gated delta rule. Grid: 32 of a head's values, value head, sequence.
//
// LANES threads share four values, and each has every LANES-th dimension of the key. The state stays in their
// registers while they walk down the sequence's rows.

const THREADS = 8 * LANES;
const SIZE = SLICES * LANES;

// [rows][mixed_stride] Queries, keys and values.
@group(0) @binding(#) var<storage, read> mixed: array<f32>;
// Both [rows][head_stride].
@group(0) @binding(#) var<storage, read> decay: array<f32>;
@group(0) @binding(#) var<storage, read> strength: array<f32>;
// [states][value heads][SIZE / 4][SIZE]
@group(0) @binding(#) var<storage, read_write> states: array<vec4f>;
// [rows][output_quads]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(group: Group, @builtin(local_invocation_index) thread: u32) {
    let head = group.id.y;
    let run = runs[group.id.z];
    let lane = thread % LANES;
    // Threads past the head's end repeat its last values, and write nothing.
    let is_inside = 8 * group.id.x + thread / LANES < SIZE / 4;
    let quad = min(8 * group.id.x + thread / LANES, SIZE / 4 - 1);
    let place = (head * SIZE / 4 + quad) * SIZE + lane;
    let state_size = shape.value_heads * SIZE * SIZE / 4;
    // each slice
    var memory$ = vec4f();
    if run.before != ABSENT && is_inside {
        memory$ = states[run.before * state_size + place + $ * LANES];
    }
    // end

    let rate = -abs(vectors[shape.rates + head]);
    for (var row = run.first; row < run.end; row++) {
        let query_at = row * shape.mixed_stride + head % shape.key_heads * SIZE + lane;
        let key_at = query_at + shape.key_heads * SIZE;
        var squares = vec4f();
        var recalled = vec4f();
        // each slice
        let query$ = mixed[query_at + $ * LANES];
        let key$ = mixed[key_at + $ * LANES];
        squares += vec4f(query$ * query$, key$ * key$, 0.0, 0.0);
        recalled += memory$ * key$;
        // end
        let scales = inverseSqrt(reduce(group, thread, squares, LANES, false).xy + shape.epsilon);
        recalled = reduce(group, thread, recalled, LANES, false);

        let fading = decay[row * shape.head_stride + head];
        let kept = exp(rate * (max(fading, 0.0) + log(1.0 + exp(-abs(fading)))));
        let share = 1.0 / (1.0 + exp(min(-strength[row * shape.head_stride + head], 80.0)));
        let at = row * shape.mixed_stride + (2 * shape.key_heads + head) * SIZE + 4 * quad;
        let value = vec4f(mixed[at], mixed[at + 1], mixed[at + 2], mixed[at + 3]);
        let change = (value - kept * scales.y * recalled) * share * scales.y;
        var sums = vec4f();
        // each slice
        memory$ = kept * memory$ + change * key$;
        sums += memory$ * query$;
        // end
        sums = reduce(group, thread, sums, LANES, false);
        if lane == 0 && is_inside {
            output[row * shape.output_quads + head * SIZE / 4 + quad] = sums * scales.x * inverseSqrt(f32(SIZE));
        }
    }

    if is_inside {
        // each slice
        states[run.after * state_size + place + $ * LANES] = memory$;
        // end
    }
}
