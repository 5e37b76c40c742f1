// Attention with a running softmax, THREADS positions at a time. Grid: heads, rows, span of the cache.
//
// A workgroup has four or eight queries that share their keys, in bunches of four. In decode they are heads of
// one row, and the cache is split among workgroups. In prefill they are rows of one head, and
// the grid's third side shares out a tile that has more.

const DIMENSIONS = 8 * OCTETS;
// Finite, since WGSL leaves infinity undefined.
const MASKED = -1e30f;

// [rows][query_stride]
@group(0) @binding(#) var<storage, read> query: array<f32>;
// [rows][query_stride]
@group(0) @binding(#) var<storage, read_write> output: array<f32>;
// [rows][heads][spans][size + 2] A span's weighted sum, then its highest score and its total weight.
@group(0) @binding(#) var<storage, read_write> partials: array<f32>;

// each bunch
var<workgroup> queries$: array<vec4f, DIMENSIONS>;
var<workgroup> shares$: array<vec4f, THREADS>;
// end
var<workgroup> places: array<u32, THREADS>;

struct Bunch {
    rows: vec4u,
    heads: vec4u,
    exists: vec4<bool>,
}

fn bunch(index: u32, id: vec3u) -> Bunch {
    let members = 4 * (index + select(id.z * BUNCHES, 0, IS_DECODE)) + vec4u(0, 1, 2, 3);
    let first_head = (shape.first_head + id.x / shape.group_tiles) * shape.group;
    if IS_DECODE {
        let heads = id.x % shape.group_tiles * 4 * BUNCHES + members;
        return Bunch(vec4u(id.y), first_head + min(heads, vec4u(shape.group - 1)), heads < vec4u(shape.group));
    }
    let tile = batch.rows[id.y];
    let rows = tile.tile_start + min(members, vec4u(tile.tile_rows - 1));
    return Bunch(rows, vec4u(first_head + id.x % shape.group_tiles), members < vec4u(tile.tile_rows));
}

fn read_queries(own: Bunch, dimension: u32) -> vec4f {
    if dimension >= shape.size {
        return vec4f();
    }
    let at = own.rows * shape.query_stride + own.heads * shape.size + dimension;
    return shape.scale * vec4f(query[at.x], query[at.y], query[at.z], query[at.w]);
}

// each bunch
fn score$(sums: vec4f, at: u32, key: vec4f) -> vec4f {
    return sums + queries$[at] * key.x + queries$[at + 1] * key.y + queries$[at + 2] * key.z
        + queries$[at + 3] * key.w;
}
// end

// Some drivers' tanh overflows before it has reached 1.
fn capped(scores: vec4f) -> vec4f {
    if shape.cap == 0.0 {
        return scores;
    }
    return shape.cap * tanh(clamp(scores / shape.cap, vec4f(-15.0), vec4f(15.0)));
}

// Writes one dimension of four queries.
fn write(own: Bunch, span: u32, dimension: u32, sums: vec4f, highest: vec4f, weight: vec4f) {
    for (var member = 0u; member < 4; member++) {
        if !own.exists[member] || dimension >= shape.size {
            continue;
        }
        if IS_DECODE && batch.spans > 1 {
            let at = ((own.rows[member] * shape.heads + own.heads[member]) * batch.spans + span) * (shape.size + 2);
            partials[at + dimension] = sums[member];
            if dimension == 0 {
                partials[at + shape.size] = highest[member];
                partials[at + shape.size + 1] = weight[member];
            }
        } else {
            let at = own.rows[member] * shape.query_stride + own.heads[member] * shape.size;
            output[at + dimension] = sums[member] / weight[member];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(group: Group, @builtin(local_invocation_index) thread: u32) {
    let id = group.id;
    let tile = batch.rows[id.y];
    let last_row = select(tile.tile_start + tile.tile_rows - 1, id.y, IS_DECODE);
    let last = batch.rows[last_row];
    let first_end = last.position + 1 - select(tile.tile_rows - 1, 0, IS_DECODE);
    var begin = first_end - min(first_end, shape.window);
    var end = select(last.position + 1, last.end, shape.is_whole != 0);
    if IS_DECODE {
        let span = min(batch.span, ((min(end, shape.window) - 1) / batch.spans / THREADS + 1) * THREADS);
        begin += id.z * span;
        end = min(end, begin + span);
    }
    // For the values, SHARERS threads have the same four dimensions and take turns at the positions.
    let quad = thread / SHARERS;

    // each bunch
    let own$ = bunch($, id);
    let positions$ = select(last.position - (last_row - own$.rows), vec4u(end - 1), shape.is_whole != 0);
    for (var dimension = thread; dimension < DIMENSIONS; dimension += THREADS) {
        queries$[dimension] = read_queries(own$, dimension);
    }
    var highest$ = vec4f(MASKED);
    var weight$ = vec4f();
    // A column for each dimension.
    var sums$ = mat4x4f();
    // end

    for (var first = begin; first < end; first += THREADS) {
        workgroupBarrier();
        let position = first + thread;
        // each bunch
        var scores$ = vec4f();
        // end
        if position < end {
            let place = find_place(last, position, id.x / shape.group_tiles);
            places[thread] = place;
            for (var octet = 0u; octet < OCTETS; octet++) {
                let key = read_key(place, octet);
                // each bunch
                scores$ = score$(score$(scores$, 8 * octet, key[0]), 8 * octet + 4, key[1]);
                // end
            }
        }
        // each bunch
        {
            let is_past = vec4u(position) <= min(positions$, vec4u(end - 1));
            let is_visible = is_past & (positions$ - position < vec4u(shape.window));
            let scores = select(vec4f(MASKED), capped(scores$), is_visible);
            let highest = max(highest$, reduce(group, thread, scores, THREADS, true));
            let shares = select(vec4f(), exp(scores - highest), is_visible);
            let fade = exp(highest$ - highest);
            shares$[thread] = shares;
            highest$ = highest;
            weight$ = weight$ * fade + shares;
            sums$ = mat4x4f(sums$[0] * fade, sums$[1] * fade, sums$[2] * fade, sums$[3] * fade);
        }
        // end
        workgroupBarrier();
        if quad < 2 * OCTETS {
            for (var index = thread % SHARERS; index < min(THREADS, end - first); index += SHARERS) {
                let value = read_value(places[index], quad);
                // each bunch
                let share$ = shares$[index];
                sums$ += mat4x4f(share$ * value.x, share$ * value.y, share$ * value.z, share$ * value.w);
                // end
            }
        }
    }

    // each bunch
    weight$ = reduce(group, thread, weight$, THREADS, false);
    for (var column = 0u; column < 4; column++) {
        let sums = reduce(group, thread, sums$[0], SHARERS, false);
        sums$ = shifted(sums$);
        if thread % SHARERS == 0 {
            write(own$, id.z, 4 * quad + column, sums, highest$, weight$);
        }
    }
    // end
}
