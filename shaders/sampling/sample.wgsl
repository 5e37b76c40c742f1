// The second pass of top-k: merges the chunks' sorted lists. Then it applies temperature, top-p and min-p and
// samples a token, as the engine's sampler does.
//
// Grid: [outputs], with a thread per chunk.

// [outputs, chunks, MAX_TOP_K] (key, token), largest first.
@group(0) @binding(#) var<storage, read> chunk_top_k: array<vec2u>;
// [outputs] A token, NO_CANDIDATE or NOT_FINITE.
@group(0) @binding(#) var<storage, read_write> sampled_tokens: array<u32>;

// [MAX_TOP_K] Each rank's probability, relative to that of the first.
var<workgroup> probs: array<f32, MAX_TOP_K>;

fn sample_token(output: u32) -> u32 {
    let best = ranked(0);
    if best.x == NON_FINITE_KEY || best.x == BANNED_KEY {
        return select(NO_CANDIDATE, NOT_FINITE, best.x == NON_FINITE_KEY);
    }
    var count = 1u;
    var total_mass = 1.0;
    for (; count < sampling[output].top_k && ranked(count).x != BANNED_KEY; count++) {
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

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    reset_ranks(thread);
    let top_k = sampling[id.x].top_k;
    var at = (id.x * params.chunks + thread) * MAX_TOP_K;
    for (var rank = 0u; rank < top_k; rank++) {
        var entry = vec2u(BANNED_KEY, 0);
        if thread < params.chunks {
            entry = chunk_top_k[at];
        }
        at += u32(is_argmax(rank, entry));
    }
    if thread < top_k {
        // A floor on the temperature keeps the quotient finite.
        probs[thread] =
            exp((from_key(ranked(thread).x) - from_key(ranked(0).x)) / max(sampling[id.x].temperature, 1e-20));
    }
    workgroupBarrier();
    if thread == 0 {
        sampled_tokens[id.x] = sample_token(id.x);
    }
}
