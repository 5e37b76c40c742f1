"""Print native llama.cpp's milliseconds to the first token for one tile of SmolVLM. Usage: MODEL PROJECTOR THREADS

It gets the better of flash attention's two settings, and its preprocessing is not counted.
"""

import ctypes
import random
import sys
from time import perf_counter

from llama_cpp import Llama, llama_pos
from llama_cpp import mtmd_cpp as mtmd

SIDE = 512
TILE_TOKENS = 64
PROMPT = "<|im_start|>User:{}What is this?<end_of_utterance>\nAssistant:"


def first_token_ms(path: str, projector: str, threads: int, flash: bool) -> float:
    model = Llama(
        path, n_ctx=512, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
    )
    # The first batch pages the weights in.
    model.eval(list(range(100, 132)))
    model._ctx.kv_cache_clear()
    params = mtmd.mtmd_context_params_default()
    params.use_gpu, params.n_threads, params.flash_attn_type = False, threads, int(flash)
    context = mtmd.mtmd_init_from_file(projector.encode(), model.model, params)

    pixels = (ctypes.c_uint8 * (3 * SIDE * SIDE)).from_buffer_copy(random.randbytes(3 * SIDE * SIDE))
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(SIDE, SIDE, pixels))
    text = PROMPT.format(mtmd.mtmd_default_marker().decode()).encode()
    chunks = mtmd.mtmd_input_chunks_init()
    prompt = mtmd.mtmd_input_text(text, len(text), False, True)
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(prompt), bitmaps, 1) == 0
    found = [
        mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))
    ]
    # It cuts every picture into several tiles, so only the last is run, which is the whole picture.
    tile = [
        chunk for chunk in found if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
    ][-1]
    assert mtmd.mtmd_input_chunk_get_n_tokens(tile) == TILE_TOKENS

    position = llama_pos(0)
    began = perf_counter()
    for chunk in (found[0], tile, found[-1]):
        is_last = chunk == found[-1]
        arguments = (context, model.ctx, chunk, position.value, 0, 512, is_last, ctypes.byref(position))
        assert mtmd.mtmd_helper_eval_chunk_single(*arguments) == 0
    return 1000 * (perf_counter() - began)


if __name__ == "__main__":
    print(min(first_token_ms(sys.argv[1], sys.argv[2], int(sys.argv[3]), flash) for flash in (True, False)))
