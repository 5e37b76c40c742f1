// One row of the batch times 16 rows of a matrix. Grid: row of the batch, then the panel of 16 in two dimensions.
//
// LANES threads share four rows and take a part each, so that neighbours read neighbouring words.

const LANES = 32u;
const THREADS = 4 * LANES;

// A part of the input for each lane. The ninth vector spreads the parts over the memory's banks.
var<workgroup> staged: array<vec4f, 9 * LANES>;

struct Inputs {
    low: mat4x4f,
    high: mat4x4f,
    sum: f32,
}

fn stage(token: u32, first_part: u32, quad: u32) {
    if first_part + quad / 8 < shape.parts {
        staged[quad + quad / 8] = read_input(token, 8 * first_part + quad);
    }
}

fn staged_inputs(lane: u32) -> Inputs {
    let at = 9 * lane;
    let low = mat4x4f(staged[at], staged[at + 1], staged[at + 2], staged[at + 3]);
    let high = mat4x4f(staged[at + 4], staged[at + 5], staged[at + 6], staged[at + 7]);
    return Inputs(low, high, total32(low, high));
}

fn dot16(w: mat4x4f, x: mat4x4f) -> f32 {
    return total(w[0] * x[0] + w[1] * x[1] + w[2] * x[2] + w[3] * x[3]);
}

// each matrix
fn dot32_$(row: u32, part: u32, x: Inputs) -> f32 {
    let w = weights$(row, part);
    let sum = w.scales.x * dot16(w.low, x.low) + w.scales.y * dot16(w.high, x.high);
    if SPLITS_MIN$ {
        return sum - w.minima.x * total16(x.low) - w.minima.y * total16(x.high);
    }
    return select(sum, sum - w.minima.x * x.sum, HAS_MIN$);
}

// end

fn multiply(matrix: u32, token: u32, thread: u32, row: u32) -> vec4f {
    var sums = vec4f();
    for (var first = 0u; first < shape.parts; first += LANES) {
        workgroupBarrier();
        stage(token, first, thread);
        stage(token, first, thread + THREADS);
        workgroupBarrier();
        let part = first + thread % LANES;
        if part < shape.parts {
            let x = staged_inputs(thread % LANES);
            // each matrix
            if matrix == $ {
                sums += vec4f(
                    dot32_$(row, part, x),
                    dot32_$(row + 1, part, x),
                    dot32_$(row + 2, part, x),
                    dot32_$(row + 3, part, x),
                );
            }
            // end
        }
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(group: Group, @builtin(local_invocation_index) thread: u32) {
    let share = find_share(group.id);
    let row = share.panel * 16 + thread / LANES * 4;
    var before = vec4f();
    var sums = vec4f();
    for (var matrix = share.first; matrix <= share.last; matrix++) {
        before = sums;
        squares = vec4f();
        sums = reduce(group, thread, multiply(matrix, group.id.x, thread, row), LANES, false);
    }
    var scale = 1.0;
    if shape.has_norm != 0 {
        scale = norm_scale(total(reduce(group, thread, squares, THREADS, false)));
    }
    if thread % LANES == 0 {
        write(share.last, group.id.x, row, sums * scale, before * scale);
    }
}
