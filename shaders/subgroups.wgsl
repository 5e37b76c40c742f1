// Threads of one subgroup exchange values without a barrier.

struct Group {
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_size) lanes: u32,
}

fn subgroup_lanes(group: Group) -> u32 {
    return group.lanes;
}

fn from_lane(value: vec4f, distance: u32) -> vec4f {
    return subgroupShuffleXor(value, distance);
}
