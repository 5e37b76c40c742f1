// The selective scan of Mamba (Gu and Dao, 2023) and Mamba-2. For each row and channel, with step = softplus(dt):
//
//   h = exp(-|A| * step) * h + step * x * B
//   output = C · h + D * x
//
// LANES threads share four channels, and each takes every LANES-th value of their states. The state h stays in
// their registers through all of the sequence's rows.
//
// Grid: [channels / 16, sequences].

const THREADS = 4 * LANES;
const STATE_SIZE = SLICES * LANES;

// [rows, x_vec4s] The first columns are the channels.
@group(0) @binding(#) var<storage, read> x: array<vec4f>;
// [rows, dt_stride] A column for each head.
@group(0) @binding(#) var<storage, read> dt: array<f32>;
// [rows, b_stride] From column b_first on: [groups, STATE_SIZE].
@group(0) @binding(#) var<storage, read> b: array<f32>;
// [rows, c_stride] From column c_first on: [groups, STATE_SIZE].
@group(0) @binding(#) var<storage, read> c: array<f32>;
// [states, channels / 4, STATE_SIZE] Four channels for each value of the state.
@group(0) @binding(#) var<storage, read_write> states: array<vec4f>;
// [rows, output_vec4s]
@group(0) @binding(#) var<storage, read_write> output: array<vec4f>;

fn gather(at: vec4u) -> vec4f {
    return vec4f(vectors[at.x], vectors[at.y], vectors[at.z], vectors[at.w]);
}

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let sequence = sequences[group.id.y];
    let lane = thread % LANES;
    let vec4_index = 4 * group.id.x + thread / LANES;
    let heads = (4 * vec4_index + vec4u(0, 1, 2, 3)) / params.head_size;
    let column = 4 * vec4_index / params.group_channels * STATE_SIZE + lane;
    let state_offset = vec4_index * STATE_SIZE + lane;
    let state_size = params.channels / 4 * STATE_SIZE;
    #repeat slice
    var state$slice = vec4f();
    if sequence.state_in != NONE {
        state$slice = states[sequence.state_in * state_size + state_offset + $slice * LANES];
    }
    #if has_rate_per_state
    let rates$slice = -abs(gather(params.a + heads * STATE_SIZE + $slice * LANES + lane));
    #end
    #end
    let d = gather(params.d + heads);

    for (var row = sequence.first; row < sequence.end; row++) {
        let input = x[row * params.x_vec4s + vec4_index];
        let at = row * params.dt_stride + heads;
        let time_step = softplus(vec4f(dt[at.x], dt[at.y], dt[at.z], dt[at.w]));
        #if has_rate_per_state
        var decay = vec4f();
        #else
        let decay = exp(-abs(vectors[params.a + heads.x]) * time_step.x);
        #end
        let b_at = row * params.b_stride + params.b_first + column;
        let c_at = row * params.c_stride + params.c_first + column;
        var sums = vec4f();
        #repeat slice
        #if has_rate_per_state
        decay = exp(rates$slice * time_step);
        #end
        state$slice = decay * state$slice + input * time_step * b[b_at + $slice * LANES];
        sums += state$slice * c[c_at + $slice * LANES];
        #end
        sums = reduce(group, thread, sums, LANES, false);
        if lane == 0 {
            output[row * params.output_vec4s + vec4_index] = sums + d * input;
        }
    }

    #repeat slice
    states[sequence.state_out * state_size + state_offset + $slice * LANES] = state$slice;
    #end
}
