"""Record sentence-transformers' results for a multilingual embedding model and for a reranker.

Usage: record_search.py

It needs the package sentence-transformers, and downloads the models.
"""

import json
import unicodedata
from importlib.metadata import version
from pathlib import Path

from record_tokenizers import digest
from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Each has other code points when it is decomposed.
TEXTS = [
    "Fünf kleine Fische schwimmen über die Steine, während die Möwen zuhören.",
    "小さなメダカが池で泳ぎながら、パンくずを食べています。",
    "Ёжик нашёл маленький ручей, в котором плавает быстрый гольян.",
    "छोटी मछली तेज़ धारा में थोड़ा आगे तैरती है, और ऩ एक अक्षर है।",
]
QUERY = "What do minnows eat?"
DOCUMENTS = [
    "The bridge was opened in 1932, and carries eight lanes of traffic.",
    "Minnows eat insect larvae, algae and tiny crustaceans.",
    "Herons and pike eat minnows.",
    "A minnow is a small freshwater fish; the name covers many species (Cyprinidae).",
    "Crème brûlée 🐟 东京",
    " ".join(f"Pond {number} holds {number * 37 % 101} minnows, which eat flies." for number in range(9)),
]
# A query and a document, either of which may be the one that is cut.
LONG_PAIRS = [(QUERY, DOCUMENTS[5]), (DOCUMENTS[5], QUERY), (DOCUMENTS[5], DOCUMENTS[3] * 2)]
SHORT_CONTEXT = 32


def every_character(embedder: SentenceTransformer) -> str:
    """A digest for each 4,096 code points of the first plane, whose decompositions no longer change."""
    digests = []
    for block in range(0x10):
        letters = [chr(code) for code in range(block << 12, (block + 1) << 12) if not 0xD800 <= code < 0xE000]
        text = "".join(f"a{letter}b {unicodedata.normalize('NFD', letter)} " for letter in letters)
        digests.append(digest(embedder.tokenizer(text, add_special_tokens=False, verbose=False).input_ids))
    return " ".join(digests)


def main() -> None:
    embedder = SentenceTransformer(EMBEDDER)
    texts = [unicodedata.normalize(form, text) for text in TEXTS for form in ["NFC", "NFD"]]
    vectors = embedder.encode(texts, normalize_embeddings=True)

    def scores(pairs: list[tuple[str, str]], context: int) -> list[float]:
        return [round(float(score), 4) for score in CrossEncoder(RERANKER, max_length=context).predict(pairs)]

    def packed(vector: list[float]) -> str:
        return " ".join(str(round(10_000 * float(value))) for value in vector)

    results = {
        "source": f"sentence-transformers {version('sentence-transformers')}",
        "embeddings": [
            {"text": text, "vector": packed(vector)} for text, vector in zip(texts, vectors, strict=True)
        ],
        "first64": packed(embedder.encode(texts[0], truncate_dim=64, normalize_embeddings=True)),
        "everyCharacter": every_character(embedder),
        "query": QUERY,
        "documents": DOCUMENTS,
        "scores": scores([(QUERY, document) for document in DOCUMENTS], 512),
        "truncated": {
            "context": SHORT_CONTEXT,
            "pairs": LONG_PAIRS,
            "scores": scores(LONG_PAIRS, SHORT_CONTEXT),
        },
    }
    text = json.dumps(results, indent=2, ensure_ascii=False)
    Path(__file__).with_name("search.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
