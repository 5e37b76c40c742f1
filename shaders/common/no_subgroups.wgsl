// The stand-in for `subgroups.wgsl` on a device without the feature: every thread is a subgroup of size one.

struct Workgroup {
    @builtin(workgroup_id) id: vec3u,
}

struct Invocation {
    @builtin(local_invocation_index) index: u32,
}

fn thread_index(group: Workgroup, invocation: Invocation) -> u32 {
    return invocation.index;
}

fn subgroup_width(group: Workgroup) -> u32 {
    return 1;
}

fn shuffle_xor(value: f32, distance: u32) -> f32 {
    return value;
}

fn shuffle_xor4(value: vec4f, distance: u32) -> vec4f {
    return value;
}
