// Merges the shortlists, and draws a token as the engine's sampler does. Grid: output.

// [outputs][chunks][MAX_CANDIDATES]
@group(0) @binding(#) var<storage, read> shortlists: array<vec2u>;
// [outputs]
@group(0) @binding(#) var<storage, read_write> chosen: array<u32>;

var<workgroup> odds: array<f32, MAX_CANDIDATES>;

fn draw(output: u32) -> u32 {
    let best = winner(0);
    if best.x == SPOILED || best.x == BANNED {
        return select(NO_CANDIDATE, NOT_FINITE, best.x == SPOILED);
    }
    var count = 1u;
    var whole = 1.0;
    for (; count < choices[output].candidates && winner(count).x != BANNED; count++) {
        whole += odds[count];
    }
    var kept = 1u;
    var mass = 1.0;
    for (; kept < count && mass < choices[output].top_p * whole && odds[kept] >= choices[output].min_p; kept++) {
        mass += odds[kept];
    }
    var point = choices[output].point * mass;
    for (var rank = 0u; rank < kept; rank++) {
        point -= odds[rank];
        if point < 0.0 {
            return winner(rank).y;
        }
    }
    return best.y;
}

// A thread for each chunk.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    open_contest(thread);
    let candidates = choices[id.x].candidates;
    var at = (id.x * shape.chunks + thread) * MAX_CANDIDATES;
    for (var rank = 0u; rank < candidates; rank++) {
        var entry = vec2u(BANNED, 0);
        if thread < shape.chunks {
            entry = shortlists[at];
        }
        at += u32(wins(rank, entry));
    }
    if thread < candidates {
        // The least temperature keeps the quotient finite.
        odds[thread] = exp((from_key(winner(thread).x) - from_key(winner(0).x)) / max(choices[id.x].temperature, 1e-20));
    }
    workgroupBarrier();
    if thread == 0 {
        chosen[id.x] = draw(id.x);
    }
}
