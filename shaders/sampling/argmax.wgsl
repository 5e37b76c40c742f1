// The sampling parameters, and a workgroup-wide argmax. Both passes of top-k call the argmax once for each rank.

// The two lists that a row of logits can have. The first is after biases, penalties and the mask, and is sampled
// from. The second is of the logits as they are, for log-probabilities.
const SAMPLED_LIST = 0u;
const RAW_LIST = 1u;
// A chunk's list has its largest entries, and after them its sum of exponentials.
const LIST_ENTRIES = MAX_TOP_K + 1;

struct SamplingParams {
    // Logits from here on are padding.
    vocab_size: u32,
    // The length of each list. The raw one's is 0 unless log-probabilities are wanted.
    lengths: array<u32, 2>,
    // Where its adjustments and its mask are in `token_data`. The mask may be NONE.
    adjustments: u32,
    adjustment_count: u32,
    mask: u32,
    // How many tokens of the chain the host has yet to see, and how many of those the repeat penalty counts.
    pending_tokens: u32,
    recent_pending_tokens: u32,
    repeat_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    // The host's random number, from 0 to 1.
    uniform_draw: f32,
}

// [outputs]
@group(0) @binding(#) var<storage, read> sampling: array<SamplingParams>;

// Where a chunk's list starts in `chunk_top_k`.
fn list_start(output: u32, list: u32, chunk: u32) -> u32 {
    return ((2 * output + list) * params.chunks + chunk) * LIST_ENTRIES;
}

// Where an output's latest tokens start in `history`. Batches of a chain write its two halves in turn.
fn history_start(chain_index: u32, output: u32) -> u32 {
    return (2 * output + chain_index % 2) * MAX_CHAINED_BATCHES;
}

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
    workgroupBarrier();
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
