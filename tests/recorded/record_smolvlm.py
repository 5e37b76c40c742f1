"""Record SmolVLM-256M's image embeddings in transformers, and a digest of its projector's tensors.

Usage: record_smolvlm.py MMPROJ

MMPROJ is the F16 file from llama.cpp's converter. It needs the packages gguf, torch and transformers.
"""

import hashlib
import json
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Every ninth value of each embedding is recorded.
STRIDE = 9


def picture() -> np.ndarray:
    """Gradients, stripes and a disc: [3, 512, 512]. The test draws the same."""
    y, x = np.indices((512, 512))
    is_in_disc = (x - 200) ** 2 + (y - 300) ** 2 < 10_000
    return np.stack([x // 2, np.where(is_in_disc, 255, y // 4), (x + 2 * y) // 40 % 2 * 200])


def main(projector: str) -> None:
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        pixels = torch.tensor(picture() / 127.5 - 1).float()[None, None]
        embeddings = torch.cat(list(model.get_image_features(pixels).pooler_output)).reshape(64, -1)
    tensors = sorted(gguf.GGUFReader(projector).tensors, key=lambda tensor: tensor.name)
    digests = "".join(hashlib.sha256(tensor.data).hexdigest() for tensor in tensors)
    results = {
        "source": f"transformers {transformers.__version__}",
        "model": MODEL,
        "tensorsSha256": hashlib.sha256(digests.encode()).hexdigest(),
        "stride": STRIDE,
        "embeddings": [" ".join(str(round(1000 * x)) for x in row[::STRIDE]) for row in embeddings.tolist()],
    }
    Path(__file__).with_name("smolvlm.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
