// Lists each row's best experts, by counting those that beat each. Grid: 64 experts, row.

// [rows][stride]
@group(0) @binding(#) var<storage, read> scores: array<f32>;
// [rows][used] The expert, and the bits of its score. Best first.
@group(0) @binding(#) var<storage, read_write> routes: array<vec2u>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.experts {
        return;
    }
    let own = scores[id.y * shape.stride + id.x];
    var rank = 0u;
    for (var expert = 0u; expert < shape.experts; expert++) {
        let other = scores[id.y * shape.stride + expert];
        rank += u32(other > own || (other == own && expert < id.x));
    }
    if rank < shape.used {
        routes[id.y * shape.used + rank] = vec2u(id.x, bitcast<u32>(own));
    }
}
