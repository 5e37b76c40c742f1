// Finds the best tokens in each chunk of the logits. Grid: chunk, output.

const THREADS = 128u;

// [outputs][logits_stride] As bits, so that no compiler assumes them to be finite.
@group(0) @binding(#) var<storage, read> logits: array<u32>;
// [outputs][chunks][MAX_CANDIDATES] Best first.
@group(0) @binding(#) var<storage, read_write> shortlists: array<vec2u>;

// A thread uses only the keys at its own number and at multiples of THREADS after it.
var<workgroup> keys: array<u32, CHUNK>;

fn own_best(thread: u32, first_token: u32) -> vec2u {
    var best = vec2u(BANNED, 0);
    for (var at = thread; at < CHUNK; at += THREADS) {
        if keys[at] > best.x {
            best = vec2u(keys[at], first_token + at);
        }
    }
    return best;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_token = id.x * CHUNK;
    for (var at = thread; at < CHUNK; at += THREADS) {
        let token = first_token + at;
        let bits = logits[id.y * shape.logits_stride + min(token, shape.logits_stride - 1)];
        let key = select(BANNED, to_key(bitcast<f32>(bits)), token < choices[id.y].vocabulary);
        keys[at] = select(key, SPOILED, (bits & 0x7f800000) == 0x7f800000);
    }
    for (var index = 0u; index < choices[id.y].biases; index++) {
        let bias = choices[id.y].bias[index];
        let at = bias.token - first_token;
        if at < CHUNK && at % THREADS == thread && keys[at] != BANNED && keys[at] != SPOILED {
            keys[at] = select(to_key(from_key(keys[at]) + bitcast<f32>(bias.amount)), BANNED, bias.amount == 0xff800000);
        }
    }

    open_contest(thread);
    let candidates = choices[id.y].candidates;
    var entry = own_best(thread, first_token);
    for (var rank = 0u; rank < candidates; rank++) {
        if wins(rank, entry) {
            keys[entry.y - first_token] = BANNED;
            entry = own_best(thread, first_token);
        }
    }
    if thread < candidates {
        shortlists[(id.y * shape.chunks + id.x) * MAX_CANDIDATES + thread] = winner(thread);
    }
}
