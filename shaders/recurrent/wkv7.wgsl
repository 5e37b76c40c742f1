// RWKV-7's recurrence (Peng et al., 2025), with its group norm and bonus: `Wkv7` in the engine has the formulas.
//
// A workgroup takes one head. Each thread prepares one key dimension for them all, and keeps one value dimension's
// row of the state S in its registers through all of the sequence's rows.
//
// Grid: [heads, sequences].

const THREADS = HEAD_SIZE;

// [rows, stride] Each row holds [heads, HEAD_SIZE]. The result replaces it.
@group(0) @binding(#) var<storage, read_write> receptance: array<f32>;
// [rows, stride]
@group(0) @binding(#) var<storage, read> key: array<f32>;
// [rows, stride]
@group(0) @binding(#) var<storage, read> value: array<f32>;
// [rows, stride] Before its sigmoid.
@group(0) @binding(#) var<storage, read> decay: array<f32>;
// [rows, stride] Before its sigmoid.
@group(0) @binding(#) var<storage, read> learning_rate: array<f32>;
// [states, heads, HEAD_SIZE / 4, HEAD_SIZE] Four key dimensions for each value dimension.
@group(0) @binding(#) var<storage, read_write> states: array<vec4f>;

// [HEAD_SIZE] For each key dimension: its decay, what it removes from the state, the key and the receptance.
var<workgroup> terms: array<vec4f, HEAD_SIZE>;
// [HEAD_SIZE] The normalised removal key.
var<workgroup> removed: array<f32, HEAD_SIZE>;

fn removed_at(at: u32) -> vec4f {
    return vec4f(removed[at], removed[at + 1], removed[at + 2], removed[at + 3]);
}

// The terms of four key dimensions, with a column for each kind.
fn terms_at(at: u32) -> mat4x4f {
    return transpose(mat4x4f(terms[at], terms[at + 1], terms[at + 2], terms[at + 3]));
}

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let sequence = sequences[group.id.y];
    let channel = group.id.x * HEAD_SIZE + thread;
    let state_offset = group.id.x * HEAD_SIZE * HEAD_SIZE / 4 + thread;
    let state_size = params.stride * HEAD_SIZE / 4;
    #repeat quad
    var state$quad = vec4f();
    if sequence.state_in != NONE {
        state$quad = states[sequence.state_in * state_size + state_offset + $quad * HEAD_SIZE];
    }
    #end

    for (var row = sequence.first; row < sequence.end; row++) {
        let at = row * params.stride + channel;
        let rate = sigmoid(learning_rate[at]);
        let removal = key[at] * vectors[params.removal_key + channel];
        let k = key[at] * (1.0 + (rate - 1.0) * vectors[params.replacement_key + channel]);
        let r = receptance[at];
        let v = value[at];
        let products = vec4f(removal * removal, r * k * vectors[params.bonus + channel], 0.0, 0.0);
        let sums = reduce(group, thread, products, THREADS, false);
        let normalised = removal * inverseSqrt(max(sums.x, params.min_squared_length));
        workgroupBarrier();
        terms[thread] = vec4f(exp(-params.decay_scale * sigmoid(decay[at])), normalised * rate, k, r);
        removed[thread] = normalised;
        workgroupBarrier();

        var recalled = 0.0;
        #repeat quad
        recalled += dot(state$quad, removed_at(4 * $quad));
        #end
        var result = 0.0;
        #repeat quad
        let terms$quad = terms_at(4 * $quad);
        state$quad = state$quad * terms$quad[0] - recalled * terms$quad[1] + v * terms$quad[2];
        result += dot(state$quad, terms$quad[3]);
        #end

        result -= reduce(group, thread, vec4f(result), THREADS, false).x / f32(HEAD_SIZE);
        let variance = reduce(group, thread, vec4f(result * result), THREADS, false).x / f32(HEAD_SIZE);
        result *= inverseSqrt(variance + params.epsilon) * vectors[params.norm_weight + channel];
        receptance[at] = result + vectors[params.norm_bias + channel] + sums.y * v;
    }

    #repeat quad
    states[sequence.state_out * state_size + state_offset + $quad * HEAD_SIZE] = state$quad;
    #end
}
