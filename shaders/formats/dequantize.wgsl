// Dequantisation helpers that all formats share. Every format is read a sub-block at a time: 32 consecutive
// weights of a matrix row, in a low and a high half of 16.

// A sub-block's unscaled values. A weight is `scales[half] * value - mins[half]`.
struct Weights {
    low: mat4x4f,
    high: mat4x4f,
    scales: vec2f,
    mins: vec2f,
}

// The same, with the values still as unsigned bytes.
struct Codes {
    low: vec4u,
    high: vec4u,
    scales: vec2f,
    mins: vec2f,
}

// Whether any of the shader's matrices has a separate min for each half.
const ANY_HAS_MIN_PER_HALF = false
    #repeat matrix
    || HAS_MIN_PER_HALF$
    #end
;

fn sum16(x: mat4x4f) -> f32 {
    return sum4((x[0] + x[1]) + (x[2] + x[3]));
}

// Expands one bit of each byte to 0x00 or 0xff.
fn byte_masks(words: vec4u, bit: u32) -> vec4u {
    return ((words >> vec4u(bit)) & vec4u(0x01010101)) * 0xff;
}

fn select_bytes(masks: vec4u, if_clear: vec4u, if_set: vec4u) -> vec4u {
    return if_clear ^ (masks & (if_clear ^ if_set));
}

// Picks one of a word's four bytes for each code, from the masks of the code's two lowest bits.
fn select_table_byte(word: u32, ones: vec4u, twos: vec4u) -> vec4u {
    let bytes = ((vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(0xff)) * 0x01010101;
    return select_bytes(twos, select_bytes(ones, bytes.xxxx, bytes.yyyy), select_bytes(ones, bytes.zzzz, bytes.wwww));
}

// Replaces each code with its entry in a 16-byte table. WGSL has no byte shuffle, and indexing would cost a memory
// read per weight, so this is a tree of selects over four codes per word.
fn lookup_table(table: vec4u, bits: u32, words: vec4u) -> vec4u {
    let ones = byte_masks(words, 0);
    let twos = byte_masks(words, 1);
    let fours = byte_masks(words, 2);
    let first = select_bytes(fours, select_table_byte(table.x, ones, twos), select_table_byte(table.y, ones, twos));
    if bits == 3 {
        return first;
    }
    let second = select_bytes(fours, select_table_byte(table.z, ones, twos), select_table_byte(table.w, ones, twos));
    return select_bytes(byte_masks(words, 3), first, second);
}

// Converts four bytes to floats and subtracts the zero point. Each byte is placed in the mantissa of a float whose
// exponent makes it count in ones. That is exact, and on most GPUs several times faster than an integer
// conversion.
fn word_to_floats(word: u32, offset: u32) -> vec4f {
    let bytes = vec4u(word, word, word >> 16, word >> 16) & vec4u(0xff, 0xff00, 0xff, 0xff00);
    let floats = bitcast<vec4f>(bytes | vec4u(0x4b000000, 0x47000000, 0x4b000000, 0x47000000));
    return floats - (vec4f(0x1p23f, 0x1p15f, 0x1p23f, 0x1p15f) + f32(offset));
}

fn bytes_to_floats(words: vec4u, offset: u32) -> mat4x4f {
    return mat4x4f(
        word_to_floats(words.x, offset),
        word_to_floats(words.y, offset),
        word_to_floats(words.z, offset),
        word_to_floats(words.w, offset),
    );
}
