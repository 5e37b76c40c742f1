// Prepares a matmul's input once for all the workgroups that read it: applies a fused RMSNorm, perhaps quantises
// to int8, and sums each sub-block, so that the weights' zero point and minimum cost nothing for each weight.
//
// A sub-block becomes 9 vec4s of floats, or 3 of int8. The last has the sums of its two halves, their total, and
// for int8 its scale.
//
// Grid: [tokens, sub_blocks / 64], with a thread for each sub-block.

const THREADS = 64u;

// [tokens, 8 * sub_blocks]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;
// [all vectors' floats / 4]
@group(0) @binding(#) var<storage, read> vectors: array<vec4f>;
// Indexed by `token_stride`, `sub_block_stride` and `plane_stride`, which make the reader's loads coalesce.
@group(0) @binding(#) var<storage, read_write> prepared: array<vec4u>;

fn norm_scale(group: Workgroup, thread: u32, start: u32) -> f32 {
    var squares = vec4f();
    for (var index = thread; index < 8 * params.sub_blocks; index += THREADS) {
        squares += input[start + index] * input[start + index];
    }
    let total = sum4(reduce(group, thread, squares, THREADS, false));
    return inverseSqrt(total / f32(params.columns) + params.epsilon);
}

fn read_input(start: u32, index: u32, scale: f32) -> vec4f {
    if params.norm_weight == NONE {
        return input[start + index];
    }
    return input[start + index] * scale * vectors[params.norm_weight / 4 + index];
}

#if quantizes
fn pack_bytes(codes: vec4i) -> u32 {
    let bytes = (bitcast<vec4u>(codes) & vec4u(0xff)) << vec4u(0, 8, 16, 24);
    // The unsigned dot product takes each code plus 128.
    return (bytes.x | bytes.y | bytes.z | bytes.w) ^ params.sign_flips;
}
#end

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    let start = group.id.x * 8 * params.sub_blocks;
    var scale = 1.0;
    if params.norm_weight != NONE {
        scale = norm_scale(group, thread, start);
    }
    let sub_block = group.id.y * THREADS + thread;
    if sub_block >= params.sub_blocks {
        return;
    }
    #repeat quad
    let x$quad = read_input(start, 8 * sub_block + $quad, scale);
    #end
    let at = group.id.x * params.token_stride + sub_block * params.sub_block_stride;

    #if quantizes
    // Magnitudes are compared as integers, so that a NaN or an infinity is the largest, and reaches the scale.
    var magnitudes = vec4u();
    #repeat quad
    magnitudes = max(magnitudes, bitcast<vec4u>(x$quad) & vec4u(0x7fffffff));
    #end
    let largest = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
    let step = max(bitcast<f32>(largest), 1e-30) / 127.0;
    #repeat quad
    let codes$quad = vec4i(round(x$quad / step));
    let word$quad = pack_bytes(codes$quad);
    #end
    prepared[at] = vec4u(word0, word1, word2, word3);
    prepared[at + params.plane_stride] = vec4u(word4, word5, word6, word7);
    let low = dot(codes0 + codes1 + codes2 + codes3, vec4i(1));
    let high = dot(codes4 + codes5 + codes6 + codes7, vec4i(1));
    let step_bits = select(bitcast<u32>(step), 0x7fc00000u, largest >= 0x7f800000);
    prepared[at + 2 * params.plane_stride] = vec4u(bitcast<vec3u>(vec3i(low, high, low + high)), step_bits);
    #else
    #repeat quad
    prepared[at + $quad * params.plane_stride] = bitcast<vec4u>(x$quad);
    #end
    let low = sum4((x0 + x1) + (x2 + x3));
    let high = sum4((x4 + x5) + (x6 + x7));
    prepared[at + 8 * params.plane_stride] = bitcast<vec4u>(vec4f(low, high, low + high, 0.0));
    #end
}
