// Groups a batch's routes by expert, in tiles, so that prefill reads an expert's weights once for many tokens.
// Tiles come in any order, which changes no result.
//
// Grid: [1], with a thread for each expert.

const THREADS = 256u;

// [rows, top_k] The expert, and the bits of its weight.
@group(0) @binding(#) var<storage, read> routes: array<vec2u>;
// [max_tiles, 1 + tile_tokens] An expert, and then its routes. What is unused holds NONE.
@group(0) @binding(#) var<storage, read_write> tiles: array<u32>;

var<workgroup> used_tiles: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let tile_words = 1 + params.tile_tokens;
    for (var at = thread; at < params.max_tiles * tile_words; at += THREADS) {
        tiles[at] = NONE;
    }
    if thread == 0 {
        atomicStore(&used_tiles, 0);
    }
    storageBarrier();
    workgroupBarrier();
    for (var expert = thread; expert < params.experts; expert += THREADS) {
        var at = 0u;
        for (var route = 0u; route < batch.count * params.top_k; route++) {
            if routes[route].x != expert {
                continue;
            }
            if at % tile_words == 0 {
                at = atomicAdd(&used_tiles, 1) * tile_words;
                tiles[at] = expert;
                at++;
            }
            tiles[at] = route;
            at++;
        }
    }
}
