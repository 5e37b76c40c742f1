// Conversions and small sums.

// Stands for a vector or a state that is not there.
const ABSENT = 0xffffffffu;

// Unlike `unpack2x16float`, this never flushes a subnormal, which a scale often is.
fn from_half(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let normal = bitcast<f32>((magnitude << 13) + (112u << 23));
    let size = select(normal, f32(magnitude) * 0x1p-24f, magnitude < 0x400);
    return select(size, -size, (bits & 0x8000) != 0);
}

// Saturates, and rounds to nearest even. `pack2x16float` alone may truncate.
fn to_halves(values: vec2f) -> u32 {
    let limited = clamp(values, vec2f(-65504.0), vec2f(65504.0));
    let bits = bitcast<vec2u>(limited);
    let normal = bitcast<vec2f>((bits + 0xfff + ((bits >> vec2u(13)) & vec2u(1))) & vec2u(0xffffe000));
    let subnormal = round(limited * 0x1p24f) * 0x1p-24f;
    return pack2x16float(select(normal, subnormal, abs(limited) < vec2f(0x1p-14f)));
}

fn from_halves(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn total(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

fn total32(low: mat4x4f, high: mat4x4f) -> f32 {
    let both = low + high;
    return total((both[0] + both[1]) + (both[2] + both[3]));
}

// Brings the next column to the front. An index would take the matrix out of registers.
fn shifted(columns: mat4x4f) -> mat4x4f {
    return mat4x4f(columns[1], columns[2], columns[3], columns[0]);
}
