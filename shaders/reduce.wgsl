// Sums and maxima across threads. They follow one binary tree whatever the subgroup size, so their bits do too.

var<workgroup> exchange: array<vec4f, THREADS>;

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

// Gives each thread the result of its run of `width` threads, which is a power of two.
fn reduce(group: Group, thread: u32, own: vec4f, width: u32, is_max: bool) -> vec4f {
    var value = own;
    let near = min(subgroup_lanes(group), width);
    for (var distance = 1u; distance < near; distance *= 2) {
        value = combine(value, from_lane(value, distance), is_max);
    }
    // Two levels of the tree for each pair of barriers.
    for (var distance = near; distance < width; distance *= 4) {
        workgroupBarrier();
        exchange[thread] = value;
        workgroupBarrier();
        value = combine(value, exchange[thread ^ distance], is_max);
        if 2 * distance < width {
            let others = combine(exchange[thread ^ (2 * distance)], exchange[thread ^ (3 * distance)], is_max);
            value = combine(value, others, is_max);
        }
    }
    return value;
}
