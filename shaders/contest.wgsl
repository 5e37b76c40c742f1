// Ranks tokens: each thread offers its best, and the workgroup finds one winner for each rank.

struct Bias {
    token: u32,
    // The bits of a float, since it may be −∞.
    amount: u32,
}

struct Choice {
    vocabulary: u32,
    candidates: u32,
    biases: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    point: f32,
    bias: array<Bias, MAX_BIASES>,
}

// [outputs]
@group(0) @binding(#) var<storage, read> choices: array<Choice>;

// A key is a logit as an integer of the same order. These two are below and above every finite one.
const BANNED = 0u;
const SPOILED = 0xffffffffu;

fn to_key(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    return select(bits | 0x80000000, ~bits, bits >= 0x80000000);
}

fn from_key(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffff, key >= 0x80000000));
}

var<workgroup> best_keys: array<atomic<u32>, MAX_CANDIDATES>;
var<workgroup> best_tokens: array<atomic<u32>, MAX_CANDIDATES>;

fn open_contest(thread: u32) {
    if thread < MAX_CANDIDATES {
        atomicStore(&best_keys[thread], BANNED);
        atomicStore(&best_tokens[thread], 0xffffffffu);
    }
    workgroupBarrier();
}

// An entry is a key and a token. Of equal keys, the lower token wins.
fn wins(rank: u32, entry: vec2u) -> bool {
    if entry.x != BANNED {
        atomicMax(&best_keys[rank], entry.x);
    }
    workgroupBarrier();
    let is_best = entry.x != BANNED && entry.x == atomicLoad(&best_keys[rank]);
    if is_best {
        atomicMin(&best_tokens[rank], entry.y);
    }
    workgroupBarrier();
    return is_best && entry.y == atomicLoad(&best_tokens[rank]);
}

fn winner(rank: u32) -> vec2u {
    return vec2u(atomicLoad(&best_keys[rank]), atomicLoad(&best_tokens[rank]));
}
