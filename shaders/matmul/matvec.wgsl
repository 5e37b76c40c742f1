// Matrix-vector product, for decode: output[tokens, rows] = input[tokens, columns] × matrix[rows, columns]ᵀ.
//
// `lanes` threads share one or two panels of four matrix rows, and one or four tokens. Each takes every `lanes`-th
// sub-block, so that their loads coalesce, and nothing is staged in workgroup memory. The inner loop is in
// `dot_float.wgsl` or `dot_int8.wgsl`, and the outputs in `epilogue.wgsl`.
//
// Grid: [tokens / TOKENS, workgroups of 64 / lanes * PANELS slots over y and z].

const THREADS = 64u;

// [tokens, 2] For MoE, each route's expert and the bits of its weight.
@group(0) @binding(#) var<storage, read> routes: array<u32>;

#repeat token
// Where the token's input starts.
var<private> input$token: u32;
#end
#repeat panel
// Where the panel starts.
var<private> panel$panel: u32;
#repeat token
var<private> sums$panel_$token: vec4f;
#end
#end

#if is_prepared
// [input rows, planes, sub_blocks] From `prepare_input.wgsl`.
@group(0) @binding(#) var<storage, read> input: array<vec4u>;

fn read_prepared(start: u32, sub_block: u32, plane: u32) -> vec4u {
    return input[start + sub_block + plane * params.sub_blocks];
}
#else
// [input rows, 8 * sub_blocks]
@group(0) @binding(#) var<storage, read> input: array<vec4f>;

// The sum of squares of the inputs that this thread has read. RMSNorm's scale is applied to the dot products
// afterwards, so the norm needs no pass of its own.
var<private> squares: vec4f;

fn read_input(start: u32, index: u32) -> vec4f {
    let x = input[start + index];
    #if has_norm
    squares = fma(x, x, squares);
    return x * vectors[params.norm_weight / 4 + index];
    #else
    return x;
    #end
}
#end

#if is_int8
fn weight_bytes(panel: u32, sub_block: u32, quad: u32) -> vec4u {
    return read_bytes(panel, sub_block, quad);
}

fn weight_scales(panel: u32, sub_block: u32, group: u32) -> Scales {
    return read_scales(panel, sub_block, group);
}
#end

var<workgroup> scratch: array<f32, THREADS>;

// Swaps a value with the thread whose index differs by the bit `distance`.
fn exchange(group: Workgroup, thread: u32, value: f32, distance: u32) -> f32 {
    if distance < subgroup_width(group) {
        return shuffle_xor(value, distance);
    }
    workgroupBarrier();
    scratch[thread] = value;
    workgroupBarrier();
    return scratch[thread ^ distance];
}

// Sums a value over the lanes whose indexes differ by `first_distance` or more.
fn sum_lanes(group: Workgroup, thread: u32, input: f32, first_distance: u32) -> f32 {
    var value = input;
    for (var distance = first_distance; distance < params.lanes; distance *= 2) {
        value += exchange(group, thread, value, distance);
    }
    return value;
}

// Sums a panel's rows over the lanes, and returns that of row `thread % 4`. At each of the first two levels a
// thread keeps half of its rows and hands over the rest, so later levels exchange one value and not four.
fn sum_rows(group: Workgroup, thread: u32, sums: vec4f) -> f32 {
    let kept = select(sums.xy, sums.zw, (thread & 2) != 0);
    let given = select(sums.zw, sums.xy, (thread & 2) != 0);
    let pair = kept + vec2f(exchange(group, thread, given.x, 2), exchange(group, thread, given.y, 2));
    let ordered = select(pair, pair.yx, (thread & 1) != 0);
    return sum_lanes(group, thread, ordered.x + exchange(group, thread, ordered.y, 1), 4);
}

@compute @workgroup_size(THREADS)
fn main(group: Workgroup, invocation: Invocation) {
    let thread = thread_index(group, invocation);
    load_levels(thread);
    let lane = thread & (params.lanes - 1);
    let first_slot = (((group.id.z * params.grid_height + group.id.y) * THREADS + thread) >> params.lane_bits) * PANELS;
    let first_token = group.id.x * TOKENS;
    let tokens = batch.count * params.tokens_per_row;
    var expert = 0u;
    if params.is_moe != 0 {
        expert = routes[2 * first_token];
    }
    var end = 0u;
    #repeat panel
    let index$panel = find_panel(first_slot + $panel, expert);
    panel$panel = panel_start(index$panel);
    end = select(params.sub_blocks, end, index$panel == NONE);
    #end
    #repeat token
    input$token = min(first_token + $token, tokens - 1) / params.tokens_per_input * params.token_stride;
    #end

    for (var sub_block = lane; sub_block < end; sub_block += params.lanes) {
        accumulate(sub_block);
    }

    var scale = 1.0;
    #if has_norm
    scale = inverseSqrt(sum_lanes(group, thread, sum4(squares), 1) / f32(params.columns) + params.epsilon);
    #end
    let row = thread % 4;
    #repeat panel
    let factor$panel = row_factors(panel$panel)[row] * scale;
    var destination$panel = find_destination(first_slot + $panel, index$panel);
    if lane >= 4 || (params.is_gated != 0 && (first_slot + $panel) % 2 == 0) {
        destination$panel.rows = 0;
    }
    #end
    #repeat token
    {
        #repeat panel
        var result$panel = sum_rows(group, thread, sums$panel_$token) * factor$panel;
        #end
        if params.is_gated != 0 {
            #if has_two_panels
            result1 *= activate(vec4f(result0)).x;
            #else
            result0 *= activate(vec4f(exchange(group, thread, result0, params.lanes))).x;
            #end
        }
        if first_token + $token < tokens {
            #repeat panel
            write_output(destination$panel, first_token + $token, row, result$panel);
            #end
        }
    }
    #end
}
