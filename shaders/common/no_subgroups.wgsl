// The stand-in for `subgroups.wgsl` on a device without the feature: every thread is a subgroup of size one.

struct Workgroup {
    @builtin(workgroup_id) id: vec3u,
}

fn subgroup_width(group: Workgroup) -> u32 {
    return 1;
}

fn shuffle_xor(value: vec4f, distance: u32) -> vec4f {
    return value;
}
