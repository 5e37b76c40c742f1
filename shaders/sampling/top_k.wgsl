// The first pass of top-k: applies the logit biases, the penalties and a grammar's mask, and finds the k largest
// logits in each chunk of the vocabulary. The logits themselves stay as they are.
//
// Grid: [chunks, outputs, lists].

const THREADS = 128u;
// In an adjustment's count: the token is among those that the repeat penalty looks at.
const IS_RECENT = 0x80000000u;

// [outputs, logits_stride] The bits of f32 values, so that no compiler can assume that they are finite.
@group(0) @binding(#) var<storage, read> logits: array<u32>;
// Each output's adjustments, as (token, the bits of its bias, its count in the reply) in order of token; and its
// mask, with a bit for each token that is allowed.
@group(0) @binding(#) var<storage, read> token_data: array<u32>;
// [outputs, 2, MAX_CHAINED_BATCHES] The tokens that an output's sequence has sampled in this chain, newest first.
@group(0) @binding(#) var<storage, read> history: array<u32>;
// [outputs, 2 lists, chunks, LIST_ENTRIES] (key, token), largest first.
@group(0) @binding(#) var<storage, read_write> chunk_top_k: array<vec2u>;

var<workgroup> keys: array<u32, CHUNK_SIZE>;
var<workgroup> exp_sums: array<f32, THREADS>;

// A token that an earlier batch of the chain sampled for this output's sequence. Age 0 is the newest.
fn pending_token(output: u32, age: u32) -> u32 {
    return history[history_start(batch.chain_index - 1, batch_row(output).token) + age];
}

// How often a token is among the newest `count` pending ones.
fn count_pending(output: u32, token: u32, count: u32) -> u32 {
    var found = 0u;
    for (var age = 0u; age < count; age++) {
        found += u32(pending_token(output, age) == token);
    }
    return found;
}

fn has_adjustment(output: u32, token: u32) -> bool {
    var low = 0u;
    var high = sampling[output].adjustment_count;
    while low < high {
        let middle = (low + high) / 2;
        let found = token_data[sampling[output].adjustments + 3 * middle];
        if found == token {
            return true;
        }
        low = select(low, middle + 1, found < token);
        high = select(middle, high, found < token);
    }
    return false;
}

// Applies a token's bias and penalties, as the engine's sampler does. `at` is its place in the chunk.
fn adjust(output: u32, token: u32, at: u32, bias_bits: u32, known_count: u32) {
    if keys[at] == BANNED_KEY || keys[at] == NON_FINITE_KEY {
        return;
    }
    if bias_bits == 0xff800000 {
        keys[at] = BANNED_KEY;
        return;
    }
    var logit = from_key(keys[at]) + bitcast<f32>(bias_bits);
    if known_count >= IS_RECENT || count_pending(output, token, sampling[output].recent_pending_tokens) > 0 {
        logit = select(logit * sampling[output].repeat_penalty, logit / sampling[output].repeat_penalty, logit > 0.0);
    }
    let count = known_count % IS_RECENT + count_pending(output, token, sampling[output].pending_tokens);
    if count > 0 {
        logit -= sampling[output].presence_penalty + sampling[output].frequency_penalty * f32(count);
    }
    keys[at] = to_key(logit);
}

// Each token is adjusted by one thread at most.
fn adjust_chunk(output: u32, first_token: u32, thread: u32) {
    for (var index = thread; index < sampling[output].adjustment_count; index += THREADS) {
        let entry = sampling[output].adjustments + 3 * index;
        let token = token_data[entry];
        if token - first_token < CHUNK_SIZE {
            adjust(output, token, token - first_token, token_data[entry + 1], token_data[entry + 2]);
        }
    }
    if thread < sampling[output].pending_tokens {
        let token = pending_token(output, thread);
        if token - first_token < CHUNK_SIZE && count_pending(output, token, thread) == 0 && !has_adjustment(output, token) {
            adjust(output, token, token - first_token, 0, 0);
        }
    }
}

fn thread_best(thread: u32, first_token: u32) -> vec2u {
    var best = vec2u(BANNED_KEY, 0);
    for (var at = thread; at < CHUNK_SIZE; at += THREADS) {
        if keys[at] > best.x {
            best = vec2u(keys[at], first_token + at);
        }
    }
    return best;
}

// This thread's share of the chunk's Σ exp(logit - max_logit).
fn thread_exp_sum(output: u32, first_token: u32, thread: u32, max_logit: f32) -> f32 {
    var sum = 0.0;
    let end = min(first_token + CHUNK_SIZE, sampling[output].vocab_size);
    for (var token = first_token + thread; token < end; token += THREADS) {
        sum += exp(bitcast<f32>(logits[output * params.logits_stride + token]) - max_logit);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = id.x * CHUNK_SIZE;
    let output = id.y;
    let list = id.z;
    let mask = select(NONE, sampling[output].mask, list == SAMPLED_LIST);
    for (var at = thread; at < CHUNK_SIZE; at += THREADS) {
        let token = first_token + at;
        let bits = logits[output * params.logits_stride + min(token, params.logits_stride - 1)];
        let is_allowed = token < sampling[output].vocab_size
            && (mask == NONE || extractBits(token_data[mask + token / 32], token % 32, 1) == 1);
        let key = select(BANNED_KEY, to_key(bitcast<f32>(bits)), is_allowed);
        keys[at] = select(key, NON_FINITE_KEY, (bits & 0x7f800000) == 0x7f800000);
    }
    workgroupBarrier();
    if list == SAMPLED_LIST {
        adjust_chunk(output, first_token, thread);
    }

    // From here on, a thread touches only the keys whose index equals its own modulo THREADS.
    reset_ranks(thread);
    var entry = thread_best(thread, first_token);
    for (var rank = 0u; rank < sampling[output].lengths[list]; rank++) {
        if is_argmax(rank, entry) {
            keys[entry.y - first_token] = BANNED_KEY;
            entry = thread_best(thread, first_token);
        }
    }
    let start = list_start(output, list, id.x);
    if thread < sampling[output].lengths[list] {
        chunk_top_k[start + thread] = ranked(thread);
    }

    if list == RAW_LIST {
        exp_sums[thread] = thread_exp_sum(output, first_token, thread, from_key(ranked(0).x));
        workgroupBarrier();
        if thread == 0 {
            var total = 0.0;
            for (var index = 0u; index < THREADS; index++) {
                total += exp_sums[index];
            }
            chunk_top_k[start + MAX_TOP_K] = vec2u(bitcast<u32>(total), 0);
        }
    }
}
