// The Gated DeltaNet recurrence (Yang et al., 2024). For each row, with q and k L2-normalised:
//
//   alpha = exp(-|decay_rate| * softplus(decay))
//   S = alpha * S + sigmoid(beta) * (v - alpha * S k) kᵀ
//   output = S q / sqrt(HEAD_SIZE)
//
// LANES threads share four value dimensions, and each takes every LANES-th key dimension. The state S stays in
// their registers through all of the sequence's rows.
//
// Grid: [HEAD_SIZE / 32, value_heads, sequences].

const THREADS = 8 * LANES;
const HEAD_SIZE = SLICES * LANES;

// [rows, qkv_stride] Each row holds [key_heads + key_heads + value_heads, HEAD_SIZE]: queries, keys, then values.
@group(0) @binding(#) var<storage, read> qkv: array<f32>;
// [rows, head_stride] A column for each value head.
@group(0) @binding(#) var<storage, read> decay: array<f32>;
// [rows, head_stride] A column for each value head.
@group(0) @binding(#) var<storage, read> beta: array<f32>;
// [states, value_heads, HEAD_SIZE / 4, HEAD_SIZE] Four value dimensions for each key dimension.
@group(0) @binding(#) var<storage, read_write> states: array<vec4f>;
// [rows, output_vec4s] Each row holds [value_heads, HEAD_SIZE].
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let head = group.id.y;
    let sequence = sequences[group.id.z];
    let lane = thread % LANES;
    // Threads past the end of the head repeat its last dimensions, and write nothing.
    let is_inside = 8 * group.id.x + thread / LANES < HEAD_SIZE / 4;
    let vec4_index = min(8 * group.id.x + thread / LANES, HEAD_SIZE / 4 - 1);
    let state_offset = (head * HEAD_SIZE / 4 + vec4_index) * HEAD_SIZE + lane;
    let state_size = params.value_heads * HEAD_SIZE * HEAD_SIZE / 4;
    #repeat slice
    var state$slice = vec4f();
    if sequence.state_in != NONE && is_inside {
        state$slice = states[sequence.state_in * state_size + state_offset + $slice * LANES];
    }
    #end

    let rate = -abs(vectors[params.decay_rates + head]);
    for (var row = sequence.first; row < sequence.end; row++) {
        let query_at = row * params.qkv_stride + head % params.key_heads * HEAD_SIZE + lane;
        let key_at = query_at + params.key_heads * HEAD_SIZE;
        var squares = vec4f();
        var state_key = vec4f();
        #repeat slice
        let query$slice = qkv[query_at + $slice * LANES];
        let key$slice = qkv[key_at + $slice * LANES];
        squares += vec4f(query$slice * query$slice, key$slice * key$slice, 0.0, 0.0);
        state_key += state$slice * key$slice;
        #end
        let inverse_norms = inverseSqrt(reduce(group, thread, squares, LANES, false).xy + params.epsilon);
        state_key = reduce(group, thread, state_key, LANES, false);

        let alpha = exp(rate * softplus(vec4f(decay[row * params.head_stride + head])).x);
        let update_rate = sigmoid(beta[row * params.head_stride + head]);
        let at = row * params.qkv_stride + (2 * params.key_heads + head) * HEAD_SIZE + 4 * vec4_index;
        let value = vec4f(qkv[at], qkv[at + 1], qkv[at + 2], qkv[at + 3]);
        let delta = (value - alpha * inverse_norms.y * state_key) * update_rate * inverse_norms.y;
        var sums = vec4f();
        #repeat slice
        state$slice = alpha * state$slice + delta * key$slice;
        sums += state$slice * query$slice;
        #end
        sums = reduce(group, thread, sums, LANES, false);
        if lane == 0 && is_inside {
            output[row * params.output_vec4s + head * HEAD_SIZE / 4 + vec4_index] =
                sums * inverse_norms.x * inverseSqrt(f32(HEAD_SIZE));
        }
    }

    if is_inside {
        #repeat slice
        states[sequence.state_out * state_size + state_offset + $slice * LANES] = state$slice;
        #end
    }
}
