// MoE router: selects each row's top-k experts. A thread finds its expert's rank by counting the higher scores.
//
// Grid: [experts / 64, rows].

// [rows, stride] A column for each expert.
@group(0) @binding(#) var<storage, read> router_logits: array<f32>;
// [rows, top_k] The expert, and the bits of its weight before any renormalisation. The best comes first.
@group(0) @binding(#) var<storage, read_write> routes: array<vec2u>;

fn selection_score(logit: f32, expert: u32) -> f32 {
    if params.selection_bias == NONE {
        return logit;
    }
    return sigmoid(logit) + vectors[params.selection_bias + expert];
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= params.experts {
        return;
    }
    let start = id.y * params.stride;
    let logit = router_logits[start + id.x];
    let score = selection_score(logit, id.x);
    var rank = 0u;
    var inverse_softmax = 0.0;
    for (var expert = 0u; expert < params.experts; expert++) {
        let other = selection_score(router_logits[start + expert], expert);
        rank += u32(expert != id.x && (other > score || (other == score && expert < id.x)));
        inverse_softmax += exp(min(router_logits[start + expert] - logit, 80.0));
    }
    if rank < params.top_k {
        let weight = select(1.0 / inverse_softmax, sigmoid(logit), params.is_sigmoid != 0);
        routes[id.y * params.top_k + rank] = vec2u(id.x, bitcast<u32>(weight));
    }
}
