// f16 conversions, horizontal sums and other small functions, which every shader includes.

// Marks an optional offset, state or window as missing.
const NONE = 0xffffffffu;

// Converts the low 16 bits. Unlike `unpack2x16float`, this never flushes a subnormal, which a block's scale can be.
fn unpack_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let normal = bitcast<f32>((magnitude << 13) + (112u << 23));
    let absolute = select(normal, f32(magnitude) * 0x1p-24f, magnitude < 0x400);
    return select(absolute, -absolute, (bits & 0x8000) != 0);
}

// Saturates, and rounds to nearest even. `pack2x16float` alone may truncate.
fn pack_2xf16(values: vec2f) -> u32 {
    let clamped = clamp(values, vec2f(-65504.0), vec2f(65504.0));
    let bits = bitcast<vec2u>(clamped);
    let normal = bitcast<vec2f>((bits + 0xfff + ((bits >> vec2u(13)) & vec2u(1))) & vec2u(0xffffe000));
    let subnormal = round(clamped * 0x1p24f) * 0x1p-24f;
    return pack2x16float(select(normal, subnormal, abs(clamped) < vec2f(0x1p-14f)));
}

fn unpack_4xf16(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn sum4(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

// sums + columns × x, written out so that it compiles to one multiply-add for each product.
fn multiply_add(sums: vec4f, columns: mat4x4f, x: vec4f) -> vec4f {
    return fma(columns[3], x.wwww, fma(columns[2], x.zzzz, fma(columns[1], x.yyyy, fma(columns[0], x.xxxx, sums))));
}

// The exponent is clamped, since WGSL leaves the result of an overflow undefined.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

// ln(1 + exp(x)). Near 1, `log` has too large a relative error, so a series takes its place there.
fn softplus(x: vec4f) -> vec4f {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small / 3.0));
    return max(x, vec4f()) + select(log(1.0 + small), series, small < vec4f(0.01));
}
