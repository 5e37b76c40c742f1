// Per-head RMSNorm (QK-norm), RoPE and the KV cache write, fused. Queries are updated in place. Keys and values go
// to the KV cache, and values are not rotated. A workgroup takes one KV head and its GQA group of query heads.
//
// Grid: [kv_heads, rows].

const THREADS = 64u;

// [rows of the whole batch, rope_pairs] Cosine and sine.
@group(0) @binding(#) var<storage, read> rope_table: array<vec2f>;
#if has_query
// [rows, query_stride] Each row holds [query_heads, head_size].
@group(0) @binding(#) var<storage, read_write> query: array<f32>;
#end
#if writes_cache
// [rows, key_stride] Each row holds [the layer's KV heads, head_size].
@group(0) @binding(#) var<storage, read> key: array<f32>;
// [rows, key_stride] Laid out like `key`.
@group(0) @binding(#) var<storage, read> value: array<f32>;
#end

// Dimensions 2 * pair and 2 * pair + 1. A head of odd size repeats its last dimension.
fn adjacent_dims(pair: u32) -> vec2u {
    return vec2u(2 * pair, min(2 * pair + 1, params.head_size - 1));
}

// The two dimensions that RoPE rotates together: adjacent ones, or in the GPT-NeoX style, ones `neox_distance`
// apart.
fn rope_dims(pair: u32) -> vec2u {
    let first = pair + pair / params.neox_distance * params.neox_distance;
    return select(
        adjacent_dims(pair),
        vec2u(first, first + params.neox_distance),
        params.is_neox != 0 && pair < params.rope_pairs,
    );
}

fn apply_norm_weight(x: vec2f, norm_weight: u32, at: vec2u) -> vec2f {
    return x * vec2f(vector_or(norm_weight, at.x, 1.0), vector_or(norm_weight, at.y, 1.0));
}

fn apply_rope(x: vec2f, source_row: u32, pair: u32) -> vec2f {
    if pair >= params.rope_pairs {
        return x;
    }
    let cos_sin = rope_table[source_row * params.rope_pairs + pair];
    return vec2f(x.x * cos_sin.x - x.y * cos_sin.y, x.x * cos_sin.y + x.y * cos_sin.x);
}

// Two RMSNorm scales, from each thread's sums of squares. A negative epsilon means that there is no norm.
fn norm_scales(group: Workgroup, thread: u32, squares: vec2f, epsilons: vec2f) -> vec2f {
    let means = reduce(group, thread, vec4f(squares, 0.0, 0.0), THREADS, false).xy / f32(params.head_size);
    return select(inverseSqrt(means + abs(epsilons)), vec2f(1.0), epsilons < vec2f());
}

#if has_query
// Each thread reads only the dimensions that it writes, so working in place is safe.
fn prepare_query(group: Workgroup, thread: u32, start: u32, source_row: u32) {
    var scale = 1.0;
    if params.query_epsilon >= 0.0 {
        var squares = 0.0;
        for (var pair = thread; 2 * pair < params.head_size; pair += THREADS) {
            let at = start + rope_dims(pair);
            squares += query[at.x] * query[at.x] + select(query[at.y] * query[at.y], 0.0, at.x == at.y);
        }
        scale = norm_scales(group, thread, vec2f(squares), vec2f(params.query_epsilon)).x;
    }
    for (var pair = thread; 2 * pair < params.head_size; pair += THREADS) {
        let at = rope_dims(pair);
        let x =
            apply_norm_weight(scale * vec2f(query[start + at.x], query[start + at.y]), params.query_norm_weight, at);
        let rotated = apply_rope(x, source_row, pair);
        query[start + at.x] = rotated.x;
        query[start + at.y] = rotated.y;
    }
}
#end

#if writes_cache
fn rotated_key(start: u32, source_row: u32, dimension: u32) -> f32 {
    let is_neox_pair = params.is_neox != 0 && dimension < 2 * params.rope_pairs;
    let neox_pair = dimension / (2 * params.neox_distance) * params.neox_distance + dimension % params.neox_distance;
    let pair = select(dimension / 2, neox_pair, is_neox_pair);
    let at = rope_dims(pair);
    let x = apply_norm_weight(vec2f(key[start + at.x], key[start + at.y]), params.key_norm_weight, at);
    let rotated = apply_rope(x, source_row, pair);
    return select(rotated.y, rotated.x, dimension == at.x);
}

fn write_kv(group: Workgroup, thread: u32, start: u32, row: Row) {
    let epsilons = vec2f(params.key_epsilon, params.value_epsilon);
    var scales = vec2f(1.0);
    if any(epsilons >= vec2f()) {
        var squares = vec2f();
        for (var at = start + thread; at < start + params.head_size; at += THREADS) {
            squares += vec2f(key[at] * key[at], value[at] * value[at]);
        }
        scales = norm_scales(group, thread, squares, epsilons);
    }
    let slot = find_slot(row, row.position, group.id.x);
    for (var pair = thread; 2 * pair < params.head_size; pair += THREADS) {
        let at = adjacent_dims(pair);
        let rotated = vec2f(rotated_key(start, row.source_row, at.x), rotated_key(start, row.source_row, at.y));
        let value_pair =
            apply_norm_weight(vec2f(value[start + at.x], value[start + at.y]), params.value_norm_weight, at);
        write_kv_pair(slot, pair, scales.x * rotated, scales.y * value_pair);
    }
    finish_kv_write(slot, thread);
}
#end

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let row = batch_row(group.id.y);
    let head = params.first_kv_head + group.id.x;
    #if has_query
    for (var query_head = head * params.gqa_group; query_head < (head + 1) * params.gqa_group; query_head++) {
        let start = group.id.y * params.query_stride + query_head * params.head_size;
        prepare_query(group, thread, start, row.source_row);
    }
    #end
    #if writes_cache
    write_kv(group, thread, group.id.y * params.key_stride + head * params.head_size, row);
    #end
}
