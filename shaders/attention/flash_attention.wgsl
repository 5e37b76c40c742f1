// Flash attention (Dao et al., 2022) over the paged KV cache: an online softmax takes CHUNK positions at a time,
// so the scores are never stored. It handles GQA, and any mask by which a row sees `look_back` positions before
// its own and `look_ahead` after it, or to the end of its image. Cross-attention sees only the positions before
// `visible_end`, and the self-attention beside it only those from `first_visible` on.
//
// A workgroup computes four or eight queries that share a KV head. Four queries occupy the components of a vec4,
// which is called a query vec below.
//
// - In decode they are query heads of one row, and the positions are split among workgroups, as in Flash-Decoding.
//   `merge_splits.wgsl` combines the results. Grid: [kv_heads * group_tiles, rows, kv_splits].
// - In prefill they are consecutive rows of one query head, from one query tile.
//   Grid: [kv_heads * gqa_group, query tiles, workgroups per query tile].

const THREADS = 64u;
// KEY_LANES threads share a position's key. More of them make for more workgroups, where there are few KV heads.
const CHUNK = THREADS / KEY_LANES;
const PADDED_HEAD_SIZE = 8 * HEAD_VEC8S;
// The score of a masked position. It is finite, since WGSL leaves infinity undefined.
const MASKED = -1e30f;

// [rows, query_stride] Each row holds [query_heads, head_size].
@group(0) @binding(#) var<storage, read> query: array<f32>;
// [rows, query_stride] Laid out like `query`.
@group(0) @binding(#) var<storage, read_write> output: array<f32>;
// [rows, query_heads, kv_splits, head_size + 2] A split's unnormalised output, then its maximum score and its sum
// of exponentials.
@group(0) @binding(#) var<storage, read_write> partials: array<f32>;

#repeat vec
// [PADDED_HEAD_SIZE] Already multiplied by the softmax scale.
var<workgroup> queries$vec: array<vec4f, PADDED_HEAD_SIZE>;
// [CHUNK] exp(score - max_score) for each position in this iteration.
var<workgroup> probs$vec: array<vec4f, CHUNK>;
#end
// [CHUNK] The KV cache slot of each position in this iteration.
var<workgroup> slots: array<u32, CHUNK>;

// The row and head of four queries. Only the first `count` exist, and the others repeat the last query.
struct QueryVec {
    rows: vec4u,
    heads: vec4u,
    count: u32,
}

fn locate_queries(index: u32, id: vec3u) -> QueryVec {
    let indices = 4 * (index + select(id.z * QUERY_VECS, 0, IS_DECODE)) + vec4u(0, 1, 2, 3);
    let first_head = (params.first_kv_head + id.x / params.group_tiles) * params.gqa_group;
    if IS_DECODE {
        let heads = id.x % params.group_tiles * 4 * QUERY_VECS + indices;
        return QueryVec(
            vec4u(id.y),
            first_head + min(heads, vec4u(params.gqa_group - 1)),
            min(params.gqa_group - min(heads.x, params.gqa_group), 4),
        );
    }
    let tile = batch_row(id.y);
    let rows = tile.tile_start + min(indices, vec4u(tile.tile_rows - 1));
    let count = min(tile.tile_rows - min(indices.x, tile.tile_rows), 4);
    return QueryVec(rows, vec4u(first_head + id.x % params.group_tiles), count);
}

// The first position that rows at these positions can see.
fn nearest_positions(positions: vec4u) -> vec4u {
    return max(positions - min(positions, vec4u(params.look_back)), min(positions, vec4u(params.first_visible)));
}

// The last position that a row can see.
fn furthest_position(index: u32) -> u32 {
    let row = batch_row(index);
    let span_end = select(row.span_ends.y, row.span_ends.x, params.sliding_window == NONE);
    return min(max(row.position + 1 + params.look_ahead, span_end), min(row.end, params.visible_end)) - 1;
}

fn load_queries(query_vec: QueryVec, dimension: u32) -> vec4f {
    if dimension >= params.head_size {
        return vec4f();
    }
    let at = query_vec.rows * params.query_stride + query_vec.heads * params.head_size + dimension;
    return params.scale * vec4f(query[at.x], query[at.y], query[at.z], query[at.w]);
}

#repeat vec
// Adds four dimensions, from `at` on, to the dot products of one key with four queries.
fn add_scores$vec(sums: vec4f, at: u32, key: vec4f) -> vec4f {
    return multiply_add(sums, mat4x4f(queries$vec[at], queries$vec[at + 1], queries$vec[at + 2], queries$vec[at + 3]), key);
}
#end

// sums * rescale, for four dimensions (columns) of four queries.
fn rescale_sums(sums: mat4x4f, rescale: vec4f) -> mat4x4f {
    return mat4x4f(sums[0] * rescale, sums[1] * rescale, sums[2] * rescale, sums[3] * rescale);
}

fn add_values(sums: mat4x4f, probs: vec4f, value: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(probs, value.xxxx, sums[0]),
        fma(probs, value.yyyy, sums[1]),
        fma(probs, value.zzzz, sums[2]),
        fma(probs, value.wwww, sums[3]),
    );
}

// Logit soft-capping. The argument is clamped, since some drivers' tanh overflows on large inputs.
fn softcap(scores: vec4f) -> vec4f {
    if params.softcap == 0.0 {
        return scores;
    }
    return params.softcap * tanh(clamp(scores / params.softcap, vec4f(-15.0), vec4f(15.0)));
}

// Writes one dimension of four queries: to `partials` if the positions are split, and otherwise to `output`.
fn write_output(query_vec: QueryVec, split: u32, dimension: u32, sums: vec4f, max_score: vec4f, exp_sum: vec4f) {
    if dimension >= params.head_size {
        return;
    }
    for (var component = 0u; component < query_vec.count; component++) {
        if IS_DECODE && kv_splits() > 1 {
            let head = query_vec.rows[component] * params.query_heads + query_vec.heads[component];
            let at = (head * kv_splits() + split) * (params.head_size + 2);
            partials[at + dimension] = sums[component];
            if dimension == 0 {
                partials[at + params.head_size] = max_score[component];
                partials[at + params.head_size + 1] = exp_sum[component];
            }
        } else {
            let at = query_vec.rows[component] * params.query_stride + query_vec.heads[component] * params.head_size;
            output[at + dimension] = sums[component] / exp_sum[component];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let id = group.id;
    let tile = batch_row(id.y);
    let last_row = select(tile.tile_start + tile.tile_rows - 1, id.y, IS_DECODE);
    let last = batch_row(last_row);
    let first_position = last.position - select(tile.tile_rows - 1, 0, IS_DECODE);
    // The positions that any of the queries can see.
    var begin = nearest_positions(vec4u(first_position)).x;
    var end = furthest_position(last_row) + 1;
    if IS_DECODE {
        let split_size = ((end - begin - 1) / kv_splits() / CHUNK + 1) * CHUNK;
        begin += id.z * split_size;
        end = min(end, begin + split_size);
    }
    // In the weighted sum of values, VALUE_LANES threads share eight dimensions and divide the positions.
    let value_vec8 = thread / VALUE_LANES;

    #repeat vec
    let query_vec$vec = locate_queries($vec, id);
    // The first and the last position that each query can see.
    let rows$vec = query_vec$vec.rows;
    let nearest$vec = nearest_positions(last.position - (last_row - rows$vec));
    let furthest$vec = vec4u(
        furthest_position(rows$vec.x),
        furthest_position(rows$vec.y),
        furthest_position(rows$vec.z),
        furthest_position(rows$vec.w),
    );
    for (var dimension = thread; dimension < PADDED_HEAD_SIZE; dimension += THREADS) {
        queries$vec[dimension] = load_queries(query_vec$vec, dimension);
    }
    var max_score$vec = vec4f(MASKED);
    var exp_sum$vec = vec4f();
    // The unnormalised output: a column for each of eight dimensions, and a row for each query.
    var low_sums$vec = mat4x4f();
    var high_sums$vec = mat4x4f();
    #end

    for (var first = begin; first < end; first += CHUNK) {
        workgroupBarrier();
        let position = first + thread / KEY_LANES;
        let is_first_lane = thread % KEY_LANES == 0;
        #repeat vec
        var scores$vec = vec4f();
        #end
        if position < end {
            let slot = find_slot(last, position, id.x / params.group_tiles);
            if is_first_lane {
                slots[thread / KEY_LANES] = slot;
            }
            // With a constant bound, a compiler would unroll the loop, hoist its loads and spill.
            for (var vec8_index = thread % KEY_LANES; 8 * vec8_index < params.head_size; vec8_index += KEY_LANES) {
                let key = read_key(slot, vec8_index);
                #repeat vec
                scores$vec = add_scores$vec(add_scores$vec(scores$vec, 8 * vec8_index, key[0]), 8 * vec8_index + 4, key[1]);
                #end
            }
        }
        #repeat vec
        {
            // Mask, then update the online softmax.
            let is_reached = vec4u(position) <= min(furthest$vec, vec4u(end - 1));
            let is_visible = is_reached & (vec4u(position) >= nearest$vec);
            let scores = select(vec4f(MASKED), softcap(reduce(group, thread, scores$vec, KEY_LANES, false)), is_visible);
            let max_score = max(max_score$vec, reduce(group, thread, scores, THREADS, true));
            let rescale = exp(max_score$vec - max_score);
            max_score$vec = max_score;
            exp_sum$vec *= rescale;
            low_sums$vec = rescale_sums(low_sums$vec, rescale);
            high_sums$vec = rescale_sums(high_sums$vec, rescale);
            if is_first_lane {
                let probs = select(vec4f(), exp(scores - max_score), is_visible);
                probs$vec[thread / KEY_LANES] = probs;
                exp_sum$vec += probs;
            }
        }
        #end
        workgroupBarrier();
        if value_vec8 < HEAD_VEC8S {
            for (var index = thread % VALUE_LANES; index < min(CHUNK, end - first); index += VALUE_LANES) {
                let value = read_value(slots[index], value_vec8);
                #repeat vec
                let prob$vec = probs$vec[index];
                low_sums$vec = add_values(low_sums$vec, prob$vec, value[0]);
                high_sums$vec = add_values(high_sums$vec, prob$vec, value[1]);
                #end
            }
        }
    }

    #repeat vec
    exp_sum$vec = reduce(group, thread, exp_sum$vec, THREADS, false);
    for (var column = 0u; column < 8; column++) {
        let sums = reduce(group, thread, low_sums$vec[0], VALUE_LANES, false);
        // The columns move down one place, since indexing them would spill them out of registers.
        low_sums$vec = mat4x4f(low_sums$vec[1], low_sums$vec[2], low_sums$vec[3], high_sums$vec[0]);
        high_sums$vec = mat4x4f(high_sums$vec[1], high_sums$vec[2], high_sums$vec[3], vec4f());
        if thread % VALUE_LANES == 0 {
            write_output(query_vec$vec, id.z, 8 * value_vec8 + column, sums, max_score$vec, exp_sum$vec);
        }
    }
    #end
}
