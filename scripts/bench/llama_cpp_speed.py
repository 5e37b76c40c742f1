"""Print native llama.cpp's tokens a second as JSON. Usage: MODEL THREADS PROMPT_TOKENS NEW_TOKENS

Flash attention suits one phase and not the other, so each phase gets the better of the two settings.
"""

import json
import sys
from time import perf_counter

from llama_cpp import Llama


def speeds(path: str, threads: int, prompt: int, new: int, flash: bool) -> dict[str, float]:
    model = Llama(
        path, n_ctx=prompt + new, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
    )
    ids = [100 + position * 7919 % 151 for position in range(prompt + new)]
    # The first batch pages the weights in.
    model.eval(ids[:32])
    model.reset()
    began = perf_counter()
    model.eval(ids[:prompt])
    prefilled = perf_counter()
    for token in ids[prompt:]:
        model.eval([token])
    return {"prefill": prompt / (prefilled - began), "decode": new / (perf_counter() - prefilled)}


if __name__ == "__main__":
    threads, prompt, new = map(int, sys.argv[2:])
    runs = [speeds(sys.argv[1], threads, prompt, new, flash) for flash in (True, False)]
    print(json.dumps({phase: max(run[phase] for run in runs) for phase in runs[0]}))
