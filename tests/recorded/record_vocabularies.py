"""Record the tokens of Unigram, of RWKV's tokenizer, and of the pre-tokenizers that have no published cases.

Usage: record_vocabularies.py LLAMA_TOKENIZE GPT2_VOCABULARY

Unigram is judged by Hugging Face's `tokenizers`, on a small vocabulary and charsmap that SentencePiece trains
here. The rest are judged by llama.cpp, on GPT-2's vocabulary (`gpt-2.gguf.gz` in the public test data).
It needs the packages gguf, sentencepiece, tokenizers and transformers.
"""

import base64
import gzip
import json
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import gguf
import sentencepiece
import tokenizers
from record_tokenizers import SPACE, TEXTS, UNSEEN, byte_level, digest, gpt4
from sentencepiece import sentencepiece_model_pb2
from transformers.convert_slow_tokenizer import bytes_to_unicode

COMPOSED = "Fünf Mädchen. がパン. Ёжик и йогурт. ऩ थोड़ा. Tiếng Việt. 물고기"
COMPATIBLE = "  ﬁns\u00a0\u00a0Ａ\r\nｶﾞ ª\u0301 \u200b\u0301 a\x01b ½"
CASES = [*TEXTS[:4], *UNSEEN, COMPOSED, unicodedata.normalize("NFD", COMPOSED), COMPATIBLE]
# llama.cpp's pre-tokenizers differ from each other on these.
CASES += ["x=`a`+12345678; costs $1000000...  I'M here's\n\n\\x41 \t 2026-01-02"]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
PRE_TOKENIZERS = ["default", "falcon3", "falcon-h1", "pixtral", "granite-docling"]


def rules() -> str:
    """NFKC's rules for the characters of the cases, in SentencePiece's format."""
    pairs = {"\n": " ", "\r": " ", "\t": " ", "\u200b": " ", SPACE: " ", "\x01": "", "ｶﾞ": "ガ"}
    for letter in "".join(CASES):
        pairs.setdefault(letter, unicodedata.normalize("NFKC", letter))
        pairs.setdefault(unicodedata.normalize("NFD", letter), unicodedata.normalize("NFKC", letter))

    def codes(text: str) -> str:
        return " ".join(f"{ord(letter):X}" for letter in text)

    return "".join(f"{codes(old)}\t{codes(new)}\n" for old, new in pairs.items() if old != new)


def unigram(folder: Path) -> dict:
    (folder / "rules.tsv").write_text(rules())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[:4], COMPOSED, TEXTS[0].lower(), "fins swim in the minnows"]),
        model_prefix=folder / "small",
        vocab_size=200,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_tsv=folder / "rules.tsv",
        minloglevel=2,
    )
    model = sentencepiece_model_pb2.ModelProto.FromString((folder / "small.model").read_bytes())
    vocab = [[text, 0.0] for text in SPECIALS] + [[piece.piece, piece.score] for piece in model.pieces[3:]]
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    metaspace = {"type": "Metaspace", "replacement": SPACE, "add_prefix_space": True}
    file = {
        "added_tokens": [{"id": index, "content": text} | flags for index, text in enumerate(SPECIALS)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": vocab},
    }
    file["post_processor"] |= {"trim_offsets": False, "add_prefix_space": True}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
    return {
        "file": json.dumps(file, ensure_ascii=False, separators=(",", ":")),
        "digests": " ".join(digest(tokenizer.encode(text).ids) for text in CASES),
        "pair": digest(tokenizer.encode(*CASES[:2]).ids),
    }


def llama_cpp(tool: str, folder: Path, model: str, tokens: list[str], merges: list[str], pre: str) -> str:
    writer = gguf.GGUFWriter(folder / "case.gguf", "llama")
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    if pre:
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    digests = []
    for text in CASES:
        (folder / "case.txt").write_bytes(text.encode())
        files = ["-m", folder / "case.gguf", "-f", folder / "case.txt"]
        command = [tool, *files, "--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"]
        digests.append(digest(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)))
    return " ".join(digests)


def minicpm5(tokens: list[str], merges: list[str]) -> str:
    """llama.cpp b9222 does not have it."""
    file = byte_level(gpt4("+"))
    steps = file["pre_tokenizer"]["pretokenizers"]
    steps.insert(0, steps[0] | {"pattern": {"Regex": r"\p{N}{1,3}"}})
    vocab = {token: index for index, token in enumerate(tokens)}
    file["model"] = {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
    return " ".join(digest(tokenizer.encode(text).ids) for text in CASES)


def main() -> None:
    tool, vocabulary = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "gpt-2.gguf").write_bytes(gzip.decompress(Path(vocabulary).read_bytes()))
        fields = gguf.GGUFReader(folder / "gpt-2.gguf").fields
        tokens, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ["tokens", "merges"])
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        escaped = [repr(bytes(byte_of[letter] for letter in token))[2:-1] for token in tokens]
        results = {
            "source": f"tokenizers {tokenizers.__version__}, and llama.cpp b9222",
            "texts": CASES,
            "unigram": unigram(folder),
            "preTokenizers": {
                pre: llama_cpp(tool, folder, "gpt2", tokens, merges, pre) for pre in PRE_TOKENIZERS
            }
            | {"minicpm5": minicpm5(tokens, merges)},
            "rwkv": llama_cpp(tool, folder, "rwkv", escaped, [], ""),
        }
    text = json.dumps(results, indent=2, ensure_ascii=False)
    Path(__file__).with_name("vocabularies.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
