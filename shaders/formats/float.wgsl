// Reads a matrix of F32, F16 or BF16. Plane n holds the nth word of every sub-block.

const VALUE_ZERO = 0f;

fn load_levels(thread: u32) {}

fn read_values(panel: u32, sub_block: u32, quad: u32) -> mat4x4f {
    let a = read_plane(panel, sub_block, quad * BITS / 8);
    let b = read_plane(panel, sub_block, quad * BITS / 8 + 1);
    if BITS == 32 {
        let c = read_plane(panel, sub_block, 4 * quad + 2);
        let d = read_plane(panel, sub_block, 4 * quad + 3);
        return mat4x4f(bitcast<vec4f>(a), bitcast<vec4f>(b), bitcast<vec4f>(c), bitcast<vec4f>(d));
    }
    if IS_BF16 {
        return mat4x4f(
            bitcast<vec4f>(a << vec4u(16)),
            bitcast<vec4f>(a & vec4u(0xffff0000)),
            bitcast<vec4f>(b << vec4u(16)),
            bitcast<vec4f>(b & vec4u(0xffff0000)),
        );
    }
    let low = unpack_pairs(a);
    let high = unpack_pairs(b);
    return mat4x4f(low[0], low[1], high[0], high[1]);
}

fn read_scales(panel: u32, sub_block: u32, group: u32) -> Scales {
    return Scales(vec4f(1.0), vec4f());
}

fn row_factors(panel: u32) -> vec4f {
    return vec4f(1.0);
}
