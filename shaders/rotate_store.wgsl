// Normalises and rotates queries in place. Does the same to keys and values, into the cache. Grid: key head, row.

const THREADS = 64u;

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
// end

// A head of odd size repeats its last dimension.
fn neighbours(pair: u32) -> vec2u {
    return vec2u(2 * pair, min(2 * pair + 1, shape.size - 1));
}

// The dimensions that turn together.
fn partners(pair: u32) -> vec2u {
    return select(neighbours(pair), vec2u(pair, pair + shape.pairs), shape.is_split != 0 && pair < shape.pairs);
}

fn gained(x: vec2f, gains: u32, at: vec2u) -> vec2f {
    return x * vec2f(vector_or(gains, at.x, 1.0), vector_or(gains, at.y, 1.0));
}

fn rotated(x: vec2f, origin: u32, pair: u32) -> vec2f {
    if pair >= shape.pairs {
        return x;
    }
    let turn = rotations[origin * shape.pairs + pair];
    return vec2f(x.x * turn.x - x.y * turn.y, x.x * turn.y + x.y * turn.x);
}

// What heads are multiplied by, from each thread's squares. A negative epsilon stands for no norm.
fn norm_scales(group: Group, thread: u32, squares: vec2f, epsilons: vec2f) -> vec2f {
    let means = reduce(group, thread, vec4f(squares, 0.0, 0.0), THREADS, false).xy / f32(shape.size);
    return select(inverseSqrt(means + abs(epsilons)), vec2f(1.0), epsilons < vec2f());
}

// each query
// A thread reads only the dimensions that it writes.
fn prepare_query(group: Group, thread: u32, start: u32, origin: u32) {
    var scale = 1.0;
    if shape.query_epsilon >= 0.0 {
        var squares = 0.0;
        for (var pair = thread; 2 * pair < shape.size; pair += THREADS) {
            let at = start + partners(pair);
            squares += query[at.x] * query[at.x] + select(query[at.y] * query[at.y], 0.0, at.x == at.y);
        }
        scale = norm_scales(group, thread, vec2f(squares), vec2f(shape.query_epsilon)).x;
    }
    for (var pair = thread; 2 * pair < shape.size; pair += THREADS) {
        let at = partners(pair);
        let x = gained(scale * vec2f(query[start + at.x], query[start + at.y]), shape.query_gains, at);
        let turned = rotated(x, origin, pair);
        query[start + at.x] = turned.x;
        query[start + at.y] = turned.y;
    }
}
// end

// each cache
fn turned_key(start: u32, origin: u32, dimension: u32) -> f32 {
    let is_apart = shape.is_split != 0 && dimension < 2 * shape.pairs;
    let pair = select(dimension / 2, dimension % max(shape.pairs, 1), is_apart);
    let at = partners(pair);
    let turned = rotated(gained(vec2f(key[start + at.x], key[start + at.y]), shape.key_gains, at), origin, pair);
    return select(turned.y, turned.x, dimension == at.x);
}

fn store(group: Group, thread: u32, start: u32, row: Row) {
    let epsilons = vec2f(shape.key_epsilon, shape.value_epsilon);
    var scales = vec2f(1.0);
    if any(epsilons >= vec2f()) {
        var squares = vec2f();
        for (var at = start + thread; at < start + shape.size; at += THREADS) {
            squares += vec2f(key[at] * key[at], value[at] * value[at]);
        }
        scales = norm_scales(group, thread, squares, epsilons);
    }
    let place = find_place(row, row.position, group.id.x);
    for (var pair = thread; 2 * pair < shape.size; pair += THREADS) {
        let at = neighbours(pair);
        let turned = vec2f(turned_key(start, row.origin, at.x), turned_key(start, row.origin, at.y));
        let plain = gained(vec2f(value[start + at.x], value[start + at.y]), shape.value_gains, at);
        put_pair(place, pair, scales.x * turned, scales.y * plain);
    }
    finish_place(place, thread);
}
// end

@compute @workgroup_size(THREADS)
fn main(group: Group, @builtin(local_invocation_index) thread: u32) {
    let row = batch.rows[group.id.y];
    let head = shape.first_head + group.id.x;
    // each query
    for (var member = head * shape.group; member < (head + 1) * shape.group; member++) {
        prepare_query(group, thread, group.id.y * shape.query_stride + member * shape.size, row.origin);
    }
    // end
    // each cache
    store(group, thread, group.id.y * shape.key_stride + head * shape.size, row);
    // end
}
