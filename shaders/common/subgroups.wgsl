// Subgroup shuffles, with which reductions exchange values without a barrier.

// These are apart from `Invocation`, since a struct is uniform only if all of its fields are.
struct Workgroup {
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_size) lanes: u32,
}

struct Invocation {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

var<workgroup> numbered_threads: atomic<u32>;

// Numbers the threads so that each subgroup's lanes are consecutive. WGSL does not promise that of
// `local_invocation_index`, so each subgroup takes the next range from a counter.
fn thread_index(group: Workgroup, invocation: Invocation) -> u32 {
    if invocation.index == 0 {
        atomicStore(&numbered_threads, 0);
    }
    workgroupBarrier();
    var first = 0u;
    if invocation.lane == 0 {
        first = atomicAdd(&numbered_threads, group.lanes);
    }
    return subgroupBroadcast(first, 0u) + invocation.lane;
}

fn subgroup_width(group: Workgroup) -> u32 {
    return group.lanes;
}

fn shuffle_xor(value: f32, distance: u32) -> f32 {
    return subgroupShuffleXor(value, distance);
}

fn shuffle_xor4(value: vec4f, distance: u32) -> vec4f {
    return subgroupShuffleXor(value, distance);
}
