// Flash attention (Dao et al., 2022) over the paged KV cache: an online softmax takes THREADS positions at a time,
// so the scores are never stored. It handles GQA, and the causal mask, sliding window and bidirectional mask.
//
// A workgroup computes four or eight queries that share a KV head. Four queries occupy the components of a vec4,
// which is called a query vec below.
//
// - In decode they are query heads of one row, and the positions are split among workgroups, as in Flash-Decoding.
//   `merge_splits.wgsl` combines the results. Grid: [kv_heads * group_tiles, rows, kv_splits].
// - In prefill they are consecutive rows of one query head, from one query tile.
//   Grid: [kv_heads * gqa_group, query tiles, workgroups per query tile].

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

#repeat query_vec
// [PADDED_HEAD_SIZE] Already multiplied by the softmax scale.
var<workgroup> queries$: array<vec4f, PADDED_HEAD_SIZE>;
// [THREADS] exp(score - max_score) for each position in this iteration.
var<workgroup> probs$: array<vec4f, THREADS>;
#end
// [THREADS] The KV cache slot of each position in this iteration.
var<workgroup> slots: array<u32, THREADS>;

// The row and head of four queries. Components past the end repeat the last query, and are not valid.
struct QueryVec {
    rows: vec4u,
    heads: vec4u,
    is_valid: vec4<bool>,
}

fn locate_queries(index: u32, id: vec3u) -> QueryVec {
    let indices = 4 * (index + select(id.z * QUERY_VECS, 0, IS_DECODE)) + vec4u(0, 1, 2, 3);
    let first_head = (params.first_kv_head + id.x / params.group_tiles) * params.gqa_group;
    if IS_DECODE {
        let heads = id.x % params.group_tiles * 4 * QUERY_VECS + indices;
        return QueryVec(
            vec4u(id.y),
            first_head + min(heads, vec4u(params.gqa_group - 1)),
            heads < vec4u(params.gqa_group),
        );
    }
    let tile = batch.rows[id.y];
    let rows = tile.tile_start + min(indices, vec4u(tile.tile_rows - 1));
    return QueryVec(rows, vec4u(first_head + id.x % params.group_tiles), indices < vec4u(tile.tile_rows));
}

fn load_queries(query_vec: QueryVec, dimension: u32) -> vec4f {
    if dimension >= params.head_size {
        return vec4f();
    }
    let at = query_vec.rows * params.query_stride + query_vec.heads * params.head_size + dimension;
    return params.scale * vec4f(query[at.x], query[at.y], query[at.z], query[at.w]);
}

#repeat query_vec
// Adds four dimensions, from `at` on, to the dot products of one key with four queries.
fn add_scores$(sums: vec4f, at: u32, key: vec4f) -> vec4f {
    return sums + queries$[at] * key.x + queries$[at + 1] * key.y + queries$[at + 2] * key.z
        + queries$[at + 3] * key.w;
}
#end

// Logit soft-capping. The argument is clamped, since some drivers' tanh overflows on large inputs.
fn softcap(scores: vec4f) -> vec4f {
    if params.softcap == 0.0 {
        return scores;
    }
    return params.softcap * tanh(clamp(scores / params.softcap, vec4f(-15.0), vec4f(15.0)));
}

// Writes one dimension of four queries: to `partials` if the positions are split, and otherwise to `output`.
fn write_output(query_vec: QueryVec, split: u32, dimension: u32, sums: vec4f, max_score: vec4f, exp_sum: vec4f) {
    for (var component = 0u; component < 4; component++) {
        if !query_vec.is_valid[component] || dimension >= params.head_size {
            continue;
        }
        if IS_DECODE && batch.kv_splits > 1 {
            let head = query_vec.rows[component] * params.query_heads + query_vec.heads[component];
            let at = (head * batch.kv_splits + split) * (params.head_size + 2);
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
fn main(group: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let id = group.id;
    let tile = batch.rows[id.y];
    let last_row = select(tile.tile_start + tile.tile_rows - 1, id.y, IS_DECODE);
    let last = batch.rows[last_row];
    let first_end = last.position + 1 - select(tile.tile_rows - 1, 0, IS_DECODE);
    // The positions that any of the queries can see. Without a sliding window, its size is the largest u32.
    var begin = first_end - min(first_end, params.sliding_window);
    var end = select(last.position + 1, last.end, params.is_bidirectional != 0);
    if IS_DECODE {
        let split_size =
            min(batch.split_size, ((min(end, params.sliding_window) - 1) / batch.kv_splits / THREADS + 1) * THREADS);
        begin += id.z * split_size;
        end = min(end, begin + split_size);
    }
    // In the weighted sum of values, THREADS_PER_VEC4 threads share four dimensions and divide the positions.
    let vec4_index = thread / THREADS_PER_VEC4;

    #repeat query_vec
    let query_vec$ = locate_queries($, id);
    // The last position that each query can see.
    let positions$ = select(last.position - (last_row - query_vec$.rows), vec4u(end - 1), params.is_bidirectional != 0);
    for (var dimension = thread; dimension < PADDED_HEAD_SIZE; dimension += THREADS) {
        queries$[dimension] = load_queries(query_vec$, dimension);
    }
    var max_score$ = vec4f(MASKED);
    var exp_sum$ = vec4f();
    // The unnormalised output: a column for each of four dimensions, and a row for each query.
    var sums$ = mat4x4f();
    #end

    for (var first = begin; first < end; first += THREADS) {
        workgroupBarrier();
        // Scores: each thread takes one position.
        let position = first + thread;
        #repeat query_vec
        var scores$ = vec4f();
        #end
        if position < end {
            let slot = find_slot(last, position, id.x / params.group_tiles);
            slots[thread] = slot;
            for (var vec8_index = 0u; vec8_index < HEAD_VEC8S; vec8_index++) {
                let key = read_key(slot, vec8_index);
                #repeat query_vec
                scores$ = add_scores$(add_scores$(scores$, 8 * vec8_index, key[0]), 8 * vec8_index + 4, key[1]);
                #end
            }
        }
        #repeat query_vec
        {
            // Mask, then update the online softmax.
            let causal_mask = vec4u(position) <= min(positions$, vec4u(end - 1));
            let is_visible = causal_mask & (positions$ - position < vec4u(params.sliding_window));
            let scores = select(vec4f(MASKED), softcap(scores$), is_visible);
            let max_score = max(max_score$, reduce(group, thread, scores, THREADS, true));
            let probs = select(vec4f(), exp(scores - max_score), is_visible);
            let rescale = exp(max_score$ - max_score);
            probs$[thread] = probs;
            max_score$ = max_score;
            exp_sum$ = exp_sum$ * rescale + probs;
            sums$ = mat4x4f(sums$[0] * rescale, sums$[1] * rescale, sums$[2] * rescale, sums$[3] * rescale);
        }
        #end
        workgroupBarrier();
        // Accumulate the values.
        if vec4_index < 2 * HEAD_VEC8S {
            for (var index = thread % THREADS_PER_VEC4; index < min(THREADS, end - first); index += THREADS_PER_VEC4) {
                let value = read_value(slots[index], vec4_index);
                #repeat query_vec
                let prob$ = probs$[index];
                sums$ += mat4x4f(prob$ * value.x, prob$ * value.y, prob$ * value.z, prob$ * value.w);
                #end
            }
        }
    }

    #repeat query_vec
    exp_sum$ = reduce(group, thread, exp_sum$, THREADS, false);
    for (var column = 0u; column < 4; column++) {
        let sums = reduce(group, thread, sums$[0], THREADS_PER_VEC4, false);
        sums$ = rotate_columns(sums$);
        if thread % THREADS_PER_VEC4 == 0 {
            write_output(query_vec$, id.z, 4 * vec4_index + column, sums, max_score$, exp_sum$);
        }
    }
    #end
}
