// The sampling parameters, and a workgroup-wide argmax. Both passes of top-k call the argmax once for each rank.

struct LogitBias {
    token: u32,
    // The bits of an f32, since it may be −∞.
    amount: u32,
}

struct SamplingParams {
    // Logits from here on are padding.
    vocab_size: u32,
    top_k: u32,
    bias_count: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    // The host's random number, from 0 to 1.
    uniform_draw: f32,
    bias: array<LogitBias, MAX_BIASES>,
}

// [outputs]
@group(0) @binding(#) var<storage, read> sampling: array<SamplingParams>;

// Atomics take only integers, so a logit is compared as a key: a u32 that sorts in the same order. These two keys
// are below and above that of every finite logit.
const BANNED_KEY = 0u;
const NON_FINITE_KEY = 0xffffffffu;

fn to_key(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    return select(bits | 0x80000000, ~bits, bits >= 0x80000000);
}

fn from_key(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffff, key >= 0x80000000));
}

// [MAX_TOP_K] The key and the token at each rank.
var<workgroup> best_keys: array<atomic<u32>, MAX_TOP_K>;
var<workgroup> best_tokens: array<atomic<u32>, MAX_TOP_K>;

fn reset_ranks(thread: u32) {
    if thread < MAX_TOP_K {
        atomicStore(&best_keys[thread], BANNED_KEY);
        atomicStore(&best_tokens[thread], 0xffffffffu);
    }
    workgroupBarrier();
}

// Every thread offers an entry, (key, token). The largest key is recorded at `rank`, and its thread gets true.
// Ties go to the lower token.
fn is_argmax(rank: u32, entry: vec2u) -> bool {
    if entry.x != BANNED_KEY {
        atomicMax(&best_keys[rank], entry.x);
    }
    workgroupBarrier();
    let is_best = entry.x != BANNED_KEY && entry.x == atomicLoad(&best_keys[rank]);
    if is_best {
        atomicMin(&best_tokens[rank], entry.y);
    }
    workgroupBarrier();
    return is_best && entry.y == atomicLoad(&best_tokens[rank]);
}

// The entry that was recorded at a rank.
fn ranked(rank: u32) -> vec2u {
    return vec2u(atomicLoad(&best_keys[rank]), atomicLoad(&best_tokens[rank]));
}
