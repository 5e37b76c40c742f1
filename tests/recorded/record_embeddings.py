"""Record the vectors that sentence-transformers gives for all-MiniLM-L6-v2.

Usage: record_embeddings.py

It needs the package sentence-transformers, and downloads the model.
"""

import json
from importlib.metadata import version
from pathlib import Path

from sentence_transformers import SentenceTransformer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Hi",
    "A small fish swims against the current.",
    "  Crème brûlée, naïve café—and ÅNGSTRÖM's résumé!\n",
    "东京 is 東京; Привет, мир 🐟",
    "fn main() { let x_1 = 0x7f; } // unbelievably antidisestablishmentarian",
    " ".join(f"Pond {number} holds {number * 37 % 101} minnows." for number in range(25)),
]


def main() -> None:
    vectors = SentenceTransformer(MODEL).encode(TEXTS, normalize_embeddings=True)
    cases = [
        {"text": text, "vector": " ".join(str(round(10_000 * float(value))) for value in vector)}
        for text, vector in zip(TEXTS, vectors, strict=True)
    ]
    results = {"source": f"sentence-transformers {version('sentence-transformers')}", "cases": cases}
    text = json.dumps(results, indent=2, ensure_ascii=False)
    Path(__file__).with_name("embeddings.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
