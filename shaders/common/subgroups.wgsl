// Subgroup shuffles, with which `reduce.wgsl` exchanges values without a barrier.

struct Workgroup {
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_size) lanes: u32,
}

fn subgroup_width(group: Workgroup) -> u32 {
    return group.lanes;
}

fn shuffle_xor(value: vec4f, distance: u32) -> vec4f {
    return subgroupShuffleXor(value, distance);
}
