// Tiled matmul, for prefill: output[tokens, rows] = input[tokens, columns] × matrix[rows, columns]ᵀ. A workgroup
// computes 32 tokens by 64 matrix rows.
//
// For each 32 columns, 64 threads unpack a matrix row each into workgroup memory, and 32 load an input row each.
// Then each of the 128 threads accumulates 4 tokens by 4 matrix rows. The tiles are in `tile_float.wgsl` or
// `tile_int8.wgsl`, and the bindings in `fused_io.wgsl`.
//
// Grid: [tokens / 32, tiles of 64 matrix rows over y and z].

// [32] Each token's RMSNorm scale.
var<workgroup> norm_scales: array<f32, 32>;

// Where a matrix row goes in the tile. Each thread reads four consecutive rows, and this order makes the rows that
// neighbouring threads read at the same time adjacent.
fn row_slot(row: u32) -> u32 {
    return row % 4 * 16 + row / 4;
}

fn read_input16(token: u32, vec4_index: u32) -> mat4x4f {
    return mat4x4f(
        read_input(token, vec4_index),
        read_input(token, vec4_index + 1),
        read_input(token, vec4_index + 2),
        read_input(token, vec4_index + 3),
    );
}

// This thread's results: a column for each of four tokens.
fn multiply(matrix: u32, thread: u32, first_token: u32, first_row: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var sub_block = 0u; sub_block < params.sub_blocks; sub_block++) {
        workgroupBarrier();
        if thread < 64 {
            load_weight_tile(matrix, row_slot(thread), first_row + thread, sub_block);
        } else if thread < 96 {
            let token = min(first_token + thread - 64, batch.count - 1);
            load_input_tile(thread - 64, read_input16(token, 8 * sub_block), read_input16(token, 8 * sub_block + 4));
        }
        workgroupBarrier();
        if first_token + thread / 16 * 4 < batch.count {
            sums = multiply_tiles(sums, thread % 16, thread / 16 * 4);
        }
    }
    return sums;
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let work = find_work(id);
    var gate_sums = mat4x4f();
    var sums = mat4x4f();
    for (var matrix = work.first; matrix <= work.last; matrix++) {
        gate_sums = sums;
        squares = vec4f();
        sums = multiply(matrix, thread, id.x * 32, work.tile * 64);
    }
    if thread - 64 < 32 {
        norm_scales[thread - 64] = 1.0;
        if params.has_norm != 0 {
            norm_scales[thread - 64] = norm_scale(sum4(squares));
        }
    }
    workgroupBarrier();
    let first = thread / 16 * 4;
    for (var slot = first; slot < min(first + 4, batch.count - id.x * 32); slot++) {
        let scale = norm_scales[slot];
        write_output(
            work.last,
            id.x * 32 + slot,
            work.tile * 64 + thread % 16 * 4,
            sums[0] * scale,
            gate_sums[0] * scale,
        );
        sums = rotate_columns(sums);
        gate_sums = rotate_columns(gate_sums);
    }
}
