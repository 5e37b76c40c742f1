// Without the feature, every thread is a subgroup of its own.

struct Group {
    @builtin(workgroup_id) id: vec3u,
}

fn subgroup_lanes(group: Group) -> u32 {
    return 1;
}

fn from_lane(value: vec4f, distance: u32) -> vec4f {
    return value;
}
