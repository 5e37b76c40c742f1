"""Print native whisper.cpp's text and milliseconds for each clip, as JSON.

Usage: MODEL THREADS FLASH_ATTENTION (LANGUAGE WAV)...

Its settings are made like Minnow's: greedy search, one sample at each higher temperature, and no symbols that
are not speech. Loading, and reading the clips, are not counted.
"""

import json
import sys
import wave
from time import perf_counter

import numpy as np
from pywhispercpp.model import Model


def samples(path: str) -> np.ndarray:
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def transcribe(model: Model, language: str, path: str) -> dict[str, str | float]:
    audio = samples(path)
    began = perf_counter()
    segments = model.transcribe(audio, language=language)
    return {"ms": 1000 * (perf_counter() - began), "text": " ".join(segment.text for segment in segments)}


if __name__ == "__main__":
    path, threads, flash, *clips = sys.argv[1:]
    model = Model(
        path,
        context_params={"use_gpu": False, "flash_attn": flash == "true"},
        n_threads=int(threads),
        greedy={"best_of": 1},
        suppress_nst=True,
        print_progress=False,
    )
    results = [transcribe(model, *clip) for clip in zip(clips[::2], clips[1::2], strict=True)]
    print(json.dumps({"system": Model.system_info(), "results": results}))
