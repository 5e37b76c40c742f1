// The first pass of top-k: applies the logit biases, and finds the k largest logits in each chunk of the
// vocabulary.
//
// Grid: [chunks, outputs].

const THREADS = 128u;

// [outputs, logits_stride] The bits of f32 values, so that no compiler can assume that they are finite.
@group(0) @binding(#) var<storage, read> logits: array<u32>;
// [outputs, chunks, MAX_TOP_K] (key, token), largest first.
@group(0) @binding(#) var<storage, read_write> chunk_top_k: array<vec2u>;

// [CHUNK_SIZE] Each thread touches only the indexes that equal its own modulo THREADS, so no barrier is needed.
var<workgroup> keys: array<u32, CHUNK_SIZE>;

fn thread_best(thread: u32, first_token: u32) -> vec2u {
    var best = vec2u(BANNED_KEY, 0);
    for (var at = thread; at < CHUNK_SIZE; at += THREADS) {
        if keys[at] > best.x {
            best = vec2u(keys[at], first_token + at);
        }
    }
    return best;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = id.x * CHUNK_SIZE;
    for (var at = thread; at < CHUNK_SIZE; at += THREADS) {
        let token = first_token + at;
        let bits = logits[id.y * params.logits_stride + min(token, params.logits_stride - 1)];
        let key = select(BANNED_KEY, to_key(bitcast<f32>(bits)), token < sampling[id.y].vocab_size);
        keys[at] = select(key, NON_FINITE_KEY, (bits & 0x7f800000) == 0x7f800000);
    }
    for (var index = 0u; index < sampling[id.y].bias_count; index++) {
        let bias = sampling[id.y].bias[index];
        let at = bias.token - first_token;
        if at < CHUNK_SIZE && at % THREADS == thread && keys[at] != BANNED_KEY && keys[at] != NON_FINITE_KEY {
            keys[at] =
                select(to_key(from_key(keys[at]) + bitcast<f32>(bias.amount)), BANNED_KEY, bias.amount == 0xff800000);
        }
    }

    reset_ranks(thread);
    let top_k = sampling[id.y].top_k;
    var entry = thread_best(thread, first_token);
    for (var rank = 0u; rank < top_k; rank++) {
        if is_argmax(rank, entry) {
            keys[entry.y - first_token] = BANNED_KEY;
            entry = thread_best(thread, first_token);
        }
    }
    if thread < top_k {
        chunk_top_k[(id.y * params.chunks + id.x) * MAX_TOP_K + thread] = ranked(thread);
    }
}
