// 32 rows of the batch times 64 rows of a matrix. Grid: 32 rows of the batch, then the panel in two dimensions.
//
// For each part, 64 threads unpack a row each into a tile, and 32 fetch an input each. Then every thread
// multiplies four of the one by four of the other.

var<workgroup> norm_scales: array<f32, 32>;

// Threads read four consecutive rows each. This order puts the rows that they read together side by side.
fn row_slot(row: u32) -> u32 {
    return row % 4 * 16 + row / 4;
}

fn read_sixteen(token: u32, quad: u32) -> mat4x4f {
    return mat4x4f(
        read_input(token, quad),
        read_input(token, quad + 1),
        read_input(token, quad + 2),
        read_input(token, quad + 3),
    );
}

// A column for each of four inputs.
fn multiply(matrix: u32, thread: u32, first_token: u32, first_row: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var part = 0u; part < shape.parts; part++) {
        workgroupBarrier();
        if thread < 64 {
            put_weights(matrix, row_slot(thread), first_row + thread, part);
        } else if thread < 96 {
            let token = min(first_token + thread - 64, batch.count - 1);
            put_inputs(thread - 64, read_sixteen(token, 8 * part), read_sixteen(token, 8 * part + 4));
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
    let share = find_share(id);
    var before = mat4x4f();
    var sums = mat4x4f();
    for (var matrix = share.first; matrix <= share.last; matrix++) {
        before = sums;
        squares = vec4f();
        sums = multiply(matrix, thread, id.x * 32, share.panel * 64);
    }
    if thread - 64 < 32 {
        norm_scales[thread - 64] = 1.0;
        if shape.has_norm != 0 {
            norm_scales[thread - 64] = norm_scale(total(squares));
        }
    }
    workgroupBarrier();
    let first = thread / 16 * 4;
    for (var slot = first; slot < min(first + 4, batch.count - id.x * 32); slot++) {
        let scale = norm_scales[slot];
        write(share.last, id.x * 32 + slot, share.panel * 64 + thread % 16 * 4, sums[0] * scale, before[0] * scale);
        sums = shifted(sums);
        before = shifted(before);
    }
}
