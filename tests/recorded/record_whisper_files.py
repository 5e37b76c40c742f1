"""Write whisper_files.json: the digests of whisper-tiny as whisper.cpp's own tools write it.

Usage: F16_FILE Q8_0_FILE. whisper.cpp's models/convert-h5-to-ggml.py makes the first from openai/whisper-tiny,
and its whisper-quantize makes the second from the first. The tests rebuild both from what `minnow convert` writes.
"""

import hashlib
import json
import sys
from pathlib import Path

from transformers.models.whisper.configuration_whisper import NON_SPEECH_TOKENS

# Minnow computes the mel filters, so the tests cannot rebuild them.
FILTERS = slice(56, 56 + 80 * 201 * 4)
GPT2_END = 50256


def digest(path: str) -> str:
    file = bytearray(Path(path).read_bytes())
    file[FILTERS] = bytes(FILTERS.stop - FILTERS.start)
    return hashlib.sha256(file).hexdigest()


if __name__ == "__main__":
    recorded = {
        "sha256": {"F16": digest(sys.argv[1]), "Q8_0": digest(sys.argv[2])},
        "englishNonSpeechTokens": [token for token in NON_SPEECH_TOKENS if token < GPT2_END],
    }
    Path(__file__).with_name("whisper_files.json").write_text(json.dumps(recorded) + "\n")
