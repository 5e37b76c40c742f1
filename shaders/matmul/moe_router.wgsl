// MoE router: selects each row's top-k experts. A thread finds its expert's rank by counting the larger logits.
//
// Grid: [experts / 64, rows].

// [rows, stride] A column for each expert.
@group(0) @binding(#) var<storage, read> router_logits: array<f32>;
// [rows, top_k] The expert, and the bits of its router logit. The largest logit comes first.
@group(0) @binding(#) var<storage, read_write> routes: array<vec2u>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.experts {
        return;
    }
    let logit = router_logits[id.y * params.stride + id.x];
    var rank = 0u;
    for (var expert = 0u; expert < params.experts; expert++) {
        let other = router_logits[id.y * params.stride + expert];
        rank += u32(other > logit || (other == logit && expert < id.x));
    }
    if rank < params.top_k {
        routes[id.y * params.top_k + rank] = vec2u(id.x, bitcast<u32>(logit));
    }
}
