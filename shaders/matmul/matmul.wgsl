// Tiled matmul, for prefill: output[tokens, rows] = input[tokens, columns] × matrix[rows, columns]ᵀ. A workgroup
// computes TILE_TOKENS tokens by TILE_PANELS panels of four matrix rows.
//
// For each sub-block of 32 columns, all threads load a share of both tiles into workgroup memory. Then each
// accumulates two panels by TOKENS tokens. The outputs are in `epilogue.wgsl`.
//
// Grid: [tiles of tokens, tiles of panels over y and z].

const PANEL_PAIRS = TILE_PANELS / 2;
const THREADS = PANEL_PAIRS * TILE_TOKENS / TOKENS;

// [sub_blocks, planes, input rows] From `prepare_input.wgsl`.
@group(0) @binding(#) var<storage, read> input: array<vec4u>;
// [tiles of tokens, 1 + TILE_TOKENS] For MoE, each tile's expert and routes, from `moe_group.wgsl`.
@group(0) @binding(#) var<storage, read> routes: array<u32>;

// [INPUT_PLANES, TILE_TOKENS]
var<workgroup> input_tile: array<vec4u, INPUT_PLANES * TILE_TOKENS>;

#repeat token
// The token's place in the tile.
var<private> input$token: u32;
#end
#repeat panel
// The panel's place in the tile.
var<private> panel$panel: u32;
#repeat token
var<private> sums$panel_$token: vec4f;
#end
#end

fn read_prepared(token: u32, sub_block: u32, plane: u32) -> vec4u {
    return input_tile[plane * TILE_TOKENS + token];
}

#if is_int8
const INPUT_PLANES = 3u;

// [8 quads, TILE_PANELS]
var<workgroup> weight_tile: array<vec4u, 8 * TILE_PANELS>;
// [GROUPS, TILE_PANELS]
var<workgroup> scale_tile: array<Scales, GROUPS * TILE_PANELS>;

fn load_weights(place: u32, panel: u32, sub_block: u32, quad: u32) {
    weight_tile[quad * TILE_PANELS + place] = read_bytes(panel, sub_block, quad);
    if quad < GROUPS {
        scale_tile[quad * TILE_PANELS + place] = read_scales(panel, sub_block, quad);
    }
}

fn weight_bytes(place: u32, sub_block: u32, quad: u32) -> vec4u {
    return weight_tile[quad * TILE_PANELS + place];
}

fn weight_scales(place: u32, sub_block: u32, group: u32) -> Scales {
    return scale_tile[group * TILE_PANELS + place];
}
#else
const INPUT_PLANES = 8u;

// [32 columns, TILE_PANELS] Dequantised, so that the inner loop is nothing but multiply-adds.
var<workgroup> weight_tile: array<vec4f, 32 * TILE_PANELS>;

fn load_weights(place: u32, panel: u32, sub_block: u32, quad: u32) {
    let weights = dequantize(panel, sub_block, quad);
    let at = 4 * quad * TILE_PANELS + place;
    weight_tile[at] = weights[0];
    weight_tile[at + TILE_PANELS] = weights[1];
    weight_tile[at + 2 * TILE_PANELS] = weights[2];
    weight_tile[at + 3 * TILE_PANELS] = weights[3];
}

fn read_weight_tile(place: u32, quad: u32) -> mat4x4f {
    let at = 4 * quad * TILE_PANELS + place;
    return mat4x4f(
        weight_tile[at],
        weight_tile[at + TILE_PANELS],
        weight_tile[at + 2 * TILE_PANELS],
        weight_tile[at + 3 * TILE_PANELS],
    );
}

fn accumulate(sub_block: u32) {
    // The bound is always 8. As a constant, it would let a compiler unroll the loop, hoist its loads and spill.
    for (var quad = 0u; quad < params.quads; quad++) {
        #repeat token
        let x$token = bitcast<vec4f>(read_prepared(input$token, sub_block, quad));
        #end
        #repeat panel
        let weights$panel = read_weight_tile(panel$panel, quad);
        #repeat token
        sums$panel_$token = multiply_add(sums$panel_$token, weights$panel, x$token);
        #end
        #end
    }
}
#end

// The token at a place in a tile, or NONE.
fn find_token(tile: u32, place: u32) -> u32 {
    if params.is_moe != 0 {
        return routes[tile * (1 + TILE_TOKENS) + 1 + place];
    }
    let token = tile * TILE_TOKENS + place;
    return select(NONE, token, token < batch.count);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var expert = 0u;
    if params.is_moe != 0 {
        expert = routes[id.x * (1 + TILE_TOKENS)];
    }
    if expert == NONE {
        return;
    }
    load_levels(thread);
    let tile_slot = (id.z * params.grid_height + id.y) * TILE_PANELS;

    // What this thread loads. Even slots come first in the tile, so that neighbours read adjacent words of it.
    let panel_place = thread % TILE_PANELS;
    let loaded_slot = tile_slot + panel_place % PANEL_PAIRS * 2 + panel_place / PANEL_PAIRS;
    let loaded_panel = panel_start(find_panel(loaded_slot, expert));
    let token_place = thread % TILE_TOKENS;
    let loaded_token = find_token(id.x, token_place);
    let loaded_input = select(loaded_token / params.tokens_per_input, 0, loaded_token == NONE);

    // What this thread computes.
    #repeat panel
    panel$panel = thread % PANEL_PAIRS + $panel * PANEL_PAIRS;
    #end
    #repeat token
    input$token = thread / PANEL_PAIRS * TOKENS + $token;
    #end
    let has_tokens = find_token(id.x, input0) != NONE;

    for (var sub_block = 0u; sub_block < params.sub_blocks; sub_block++) {
        workgroupBarrier();
        for (var quad = thread / TILE_PANELS; quad < 8; quad += THREADS / TILE_PANELS) {
            load_weights(panel_place, loaded_panel, sub_block, quad);
        }
        for (var plane = thread / TILE_TOKENS; plane < INPUT_PLANES; plane += THREADS / TILE_TOKENS) {
            input_tile[plane * TILE_TOKENS + token_place] =
                input[sub_block * params.sub_block_stride + plane * params.plane_stride + loaded_input];
        }
        workgroupBarrier();
        if has_tokens {
            accumulate(sub_block);
        }
    }

    #repeat panel
    let slot$panel = tile_slot + thread % PANEL_PAIRS * 2 + $panel;
    let index$panel = find_panel(slot$panel, expert);
    let factors$panel = row_factors(panel_start(index$panel));
    var destination$panel = find_destination(slot$panel, index$panel);
    #end
    if params.is_gated != 0 {
        destination0.rows = 0;
    }
    // A loop, so that the epilogue's code is there only once.
    for (var index = 0u; index < TOKENS; index++) {
        let token = find_token(id.x, input0 + index);
        if token == NONE {
            break;
        }
        #repeat panel
        var results$panel = vec4f();
        #repeat token
        results$panel = select(results$panel, sums$panel_$token, index == $token);
        #end
        results$panel *= factors$panel;
        #end
        if params.is_gated != 0 {
            results1 *= activate(results0);
        }
        for (var row = 0u; row < 4; row++) {
            #repeat panel
            write_output(destination$panel, token, row, results$panel[row]);
            #end
        }
    }
}
