// What every weight format shares. A matrix is stored in panels of four rows, and each component of a vec4 belongs
// to one of those rows. A row is read in sub-blocks of 32 weights, and a sub-block in eight quads of four. Below,
// `panel` is where a panel starts in `matrix`. `layout.rs` in the GPU crate gives the planes of a panel.
//
// `quant.wgsl` or `float.wgsl` supplies `read_values`, `read_scales` and VALUE_ZERO, such that
//
//   weight = row_factor * (scale * (value - VALUE_ZERO) - minimum)

// [panels, panel_vec4s]
@group(0) @binding(#) var<storage, read> matrix: array<vec4u>;

// One or two groups of weights in a sub-block share a scale.
const QUADS_PER_GROUP = 8 / GROUPS;

struct Scales {
    scale: vec4f,
    minimum: vec4f,
}

fn read_plane(panel: u32, sub_block: u32, plane: u32) -> vec4u {
    return matrix[panel + sub_block + plane * params.sub_blocks];
}

// A quad's weights, but for their row factors. Each column of the result is one column of the panel.
fn dequantize(panel: u32, sub_block: u32, quad: u32) -> mat4x4f {
    let values = read_values(panel, sub_block, quad);
    let scales = read_scales(panel, sub_block, quad / QUADS_PER_GROUP);
    return mat4x4f(
        (values[0] - VALUE_ZERO) * scales.scale - scales.minimum,
        (values[1] - VALUE_ZERO) * scales.scale - scales.minimum,
        (values[2] - VALUE_ZERO) * scales.scale - scales.minimum,
        (values[3] - VALUE_ZERO) * scales.scale - scales.minimum,
    );
}

// Converts the two f16 in each row's word. The columns of the result are the low and the high halves.
fn unpack_pairs(words: vec4u) -> mat2x4f {
    let a = unpack2x16float(words.x);
    let b = unpack2x16float(words.y);
    let c = unpack2x16float(words.z);
    let d = unpack2x16float(words.w);
    return mat2x4f(a.x, b.x, c.x, d.x, a.y, b.y, c.y, d.y);
}
