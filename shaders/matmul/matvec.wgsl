// Matrix-vector product, for decode: output[token, rows] = matrix[rows, columns] × input[token, columns]. A
// workgroup computes 16 matrix rows for one token. The bindings are in `fused_io.wgsl`.
//
// LANES threads share four matrix rows and take 32 columns each, so that their reads coalesce.
//
// Grid: [tokens, tiles of 16 matrix rows over y and z].

const LANES = 32u;
const THREADS = 4 * LANES;

// [LANES, 9] 32 input values for each lane. The ninth vec4 is padding, which avoids bank conflicts.
var<workgroup> staged: array<vec4f, 9 * LANES>;

// 32 input values, and their sum.
struct Inputs {
    low: mat4x4f,
    high: mat4x4f,
    sum: f32,
}

fn stage_input(token: u32, first_sub_block: u32, vec4_index: u32) {
    if first_sub_block + vec4_index / 8 < params.sub_blocks {
        staged[vec4_index + vec4_index / 8] = read_input(token, 8 * first_sub_block + vec4_index);
    }
}

fn staged_inputs(lane: u32) -> Inputs {
    let at = 9 * lane;
    let low = mat4x4f(staged[at], staged[at + 1], staged[at + 2], staged[at + 3]);
    let high = mat4x4f(staged[at + 4], staged[at + 5], staged[at + 6], staged[at + 7]);
    return Inputs(low, high, sum32(low, high));
}

fn dot16(w: mat4x4f, x: mat4x4f) -> f32 {
    return sum4(w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3]);
}

#repeat matrix
fn dot32_$(row: u32, sub_block: u32, x: Inputs) -> f32 {
    let w = weights$(row, sub_block);
    let sum = w.scales.x * dot16(w.low, x.low) + w.scales.y * dot16(w.high, x.high);
    if HAS_MIN_PER_HALF$ {
        return sum - w.mins.x * sum16(x.low) - w.mins.y * sum16(x.high);
    }
    return select(sum, sum - w.mins.x * x.sum, HAS_MIN$);
}

#end

// This thread's partial sums for four matrix rows, from `row` on.
fn multiply(matrix: u32, token: u32, thread: u32, row: u32) -> vec4f {
    var sums = vec4f();
    for (var first = 0u; first < params.sub_blocks; first += LANES) {
        workgroupBarrier();
        stage_input(token, first, thread);
        stage_input(token, first, thread + THREADS);
        workgroupBarrier();
        let sub_block = first + thread % LANES;
        if sub_block < params.sub_blocks {
            let x = staged_inputs(thread % LANES);
            #repeat matrix
            if matrix == $ {
                sums += vec4f(
                    dot32_$(row, sub_block, x),
                    dot32_$(row + 1, sub_block, x),
                    dot32_$(row + 2, sub_block, x),
                    dot32_$(row + 3, sub_block, x),
                );
            }
            #end
        }
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let work = find_work(group.id);
    let row = work.tile * 16 + thread / LANES * 4;
    var gate_sums = vec4f();
    var sums = vec4f();
    for (var matrix = work.first; matrix <= work.last; matrix++) {
        gate_sums = sums;
        squares = vec4f();
        sums = reduce(group, thread, multiply(matrix, group.id.x, thread, row), LANES, false);
    }
    var scale = 1.0;
    if params.has_norm != 0 {
        scale = norm_scale(sum4(reduce(group, thread, squares, THREADS, false)));
    }
    if thread % LANES == 0 {
        write_output(work.last, group.id.x, row, sums * scale, gate_sums * scale);
    }
}
