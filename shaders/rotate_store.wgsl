// Rotates queries in place, and stores rotated keys and values in the cache. Grid: key head, row.

// [rows][pairs] Cosine and sine.
@group(0) @binding(#) var<storage, read> rotations: array<vec2f>;
// each query
// [rows][query_stride]
@group(0) @binding(#) var<storage, read_write> query: array<f32>;
// end
// each cache
// Both [rows][key_stride].
@group(0) @binding(#) var<storage, read> key: array<f32>;
@group(0) @binding(#) var<storage, read> value: array<f32>;
@group(0) @binding(#) var<storage, read_write> keys: array<u32>;
@group(0) @binding(#) var<storage, read_write> values: array<u32>;
// end

fn rotated(x: vec2f, origin: u32, pair: u32) -> vec2f {
    if pair >= shape.pairs {
        return x;
    }
    let turn = rotations[origin * shape.pairs + pair];
    return vec2f(x.x * turn.x - x.y * turn.y, x.x * turn.y + x.y * turn.x);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = batch.rows[id.y];
    let head = shape.first_head + id.x;
    for (var pair = thread; 2 * pair < shape.size; pair += 64) {
        // each query
        for (var member = 0u; member < shape.group && pair < shape.pairs; member++) {
            let at = id.y * shape.query_stride + (head * shape.group + member) * shape.size + 2 * pair;
            let turned = rotated(vec2f(query[at], query[at + 1]), row.origin, pair);
            query[at] = turned.x;
            query[at + 1] = turned.y;
        }
        // end
        // each cache
        let at = id.y * shape.key_stride + head * shape.size + 2 * pair;
        // A head of odd size repeats its last value, where the query is zero.
        let next = at + u32(2 * pair + 1 < shape.size);
        let start = page_start(row.pages, row.position, id.x);
        let slot = row.position % PAGE_TOKENS;
        let turned = rotated(vec2f(key[at], key[next]), row.origin, pair);
        keys[(start + pair / 4 * PAGE_TOKENS + slot) * 4 + pair % 4] = to_halves(turned);
        values[(start + slot * OCTETS) * 4 + pair] = to_halves(vec2f(value[at], value[next]));
        // end
    }
}
