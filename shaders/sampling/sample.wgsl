// The second pass of top-k: merges the chunks' sorted lists. Then it applies temperature, top-p and min-p and
// samples a token, as the engine's sampler does, and computes log-probabilities if they are wanted.
//
// Grid: [outputs], with a thread per chunk.

// [outputs, 2 lists, chunks, LIST_ENTRIES] (key, token), largest first.
@group(0) @binding(#) var<storage, read> chunk_top_k: array<vec2u>;
// [outputs, logits_stride]
@group(0) @binding(#) var<storage, read> logits: array<f32>;
// [outputs, 2, MAX_CHAINED_BATCHES] The tokens that an output's sequence has sampled in this chain, newest first.
@group(0) @binding(#) var<storage, read_write> history: array<u32>;
// [outputs]
@group(0) @binding(#) var<storage, read_write> details: array<Details>;
// [outputs] A token, NO_CANDIDATE or NOT_FINITE.
@group(0) @binding(#) var<storage, read_write> sampled_tokens: array<u32>;

// What the host may read back beside a token. Unused entries have the token NONE.
struct Details {
    logprob: f32,
    top_k: array<u32, MAX_TOP_K>,
    top_tokens: array<u32, MAX_TOP_K>,
    top_logprobs: array<f32, MAX_TOP_K>,
}

// [MAX_TOP_K] Each rank's probability, relative to that of the first.
var<workgroup> probs: array<f32, MAX_TOP_K>;

fn sample_token(output: u32) -> u32 {
    let best = ranked(0);
    if best.x == NON_FINITE_KEY || best.x == BANNED_KEY {
        return select(NO_CANDIDATE, NOT_FINITE, best.x == NON_FINITE_KEY);
    }
    var count = 1u;
    var total_mass = 1.0;
    for (; count < sampling[output].lengths[SAMPLED_LIST] && ranked(count).x != BANNED_KEY; count++) {
        total_mass += probs[count];
    }
    var kept = 1u;
    var mass = 1.0;
    for (;
        kept < count && mass < sampling[output].top_p * total_mass && probs[kept] >= sampling[output].min_p;
        kept++
    ) {
        mass += probs[kept];
    }
    var uniform_draw = sampling[output].uniform_draw * mass;
    for (var rank = 0u; rank < kept; rank++) {
        uniform_draw -= probs[rank];
        if uniform_draw < 0.0 {
            return ranked(rank).y;
        }
    }
    return best.y;
}

// Leaves the best entries of all the chunks' lists in `ranked`.
fn merge_lists(output: u32, list: u32, thread: u32) {
    reset_ranks(thread);
    var at = list_start(output, list, thread);
    for (var rank = 0u; rank < sampling[output].lengths[list]; rank++) {
        var entry = vec2u(BANNED_KEY, 0);
        if thread < params.chunks {
            entry = chunk_top_k[at];
        }
        at += u32(is_argmax(rank, entry));
    }
}

// log Σ exp(logit), from each chunk's largest logit and its sum of exponentials relative to that.
fn log_sum_exp(output: u32, max_logit: f32) -> f32 {
    var total = 0.0;
    for (var chunk = 0u; chunk < params.chunks; chunk++) {
        let start = list_start(output, RAW_LIST, chunk);
        let largest = chunk_top_k[start].x;
        if largest != BANNED_KEY {
            total += bitcast<f32>(chunk_top_k[start + MAX_TOP_K].x) * exp(from_key(largest) - max_logit);
        }
    }
    return max_logit + log(total);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let output = id.x;
    merge_lists(output, SAMPLED_LIST, thread);
    if thread < MAX_TOP_K {
        details[output].top_k[thread] = ranked(thread).y;
    }
    if thread < sampling[output].lengths[SAMPLED_LIST] {
        // A floor on the temperature keeps the quotient finite.
        probs[thread] =
            exp((from_key(ranked(thread).x) - from_key(ranked(0).x)) / max(sampling[output].temperature, 1e-20));
    }
    workgroupBarrier();
    var token = 0u;
    let newest = history_start(batch.chain_index, output);
    if thread == 0 {
        token = sample_token(output);
        sampled_tokens[output] = token;
        history[newest] = token;
    } else if thread <= min(batch.chain_index, MAX_CHAINED_BATCHES - 1) {
        history[newest + thread] = history[history_start(batch.chain_index - 1, batch_row(output).token) + thread - 1];
    }

    if sampling[output].lengths[RAW_LIST] == 0 {
        return;
    }
    merge_lists(output, RAW_LIST, thread);
    if thread < MAX_TOP_K {
        let normaliser = log_sum_exp(output, from_key(ranked(0).x));
        details[output].top_tokens[thread] = ranked(thread).y;
        details[output].top_logprobs[thread] = from_key(ranked(thread).x) - normaliser;
        if thread == 0 {
            details[output].logprob =
                logits[output * params.logits_stride + min(token, params.logits_stride - 1)] - normaliser;
        }
    }
}
