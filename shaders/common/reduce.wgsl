// Sum and max reductions across a workgroup. They follow the same binary tree for every subgroup size, so the
// result is the same to the bit with or without subgroups. `thread` must come from `thread_index`.

var<workgroup> scratch: array<vec4f, THREADS>;

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

// Reduces each aligned group of `width` threads, a power of two, and returns the result to all of them.
fn reduce(group: Workgroup, thread: u32, input: vec4f, width: u32, is_max: bool) -> vec4f {
    var value = input;
    let shuffle_width = min(subgroup_width(group), width);
    for (var distance = 1u; distance < shuffle_width; distance *= 2) {
        value = combine(value, shuffle_xor4(value, distance), is_max);
    }
    // The remaining levels go through workgroup memory, two for each pair of barriers.
    for (var distance = shuffle_width; distance < width; distance *= 4) {
        workgroupBarrier();
        scratch[thread] = value;
        workgroupBarrier();
        value = combine(value, scratch[thread ^ distance], is_max);
        if 2 * distance < width {
            let others = combine(scratch[thread ^ (2 * distance)], scratch[thread ^ (3 * distance)], is_max);
            value = combine(value, others, is_max);
        }
    }
    return value;
}
