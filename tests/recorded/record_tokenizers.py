"""Record how Hugging Face's `tokenizers` reads texts, for the tests of tokenizers and their conversion.

Each family of models gets its published steps around a small vocabulary, trained here on the texts.
It needs the packages tokenizers and transformers.
"""

import hashlib
import json
from pathlib import Path

import tokenizers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.tokenization_utils_base import generate_merges

SPACE = "\u2581"
TEXTS = [
    "The minnow's fins weren't THEIR'S; I'LL count 1234567 of them, or 3.14.",
    "def swim(self):\n    if self.speedKm/h:\n\n\n\t\treturn   camelCaseHTTPName//\r\n",
    "Café naïve Ångström İstanbul ΟΔΟΣ Straße, привет мир!",
    "小魚が泳ぐ。 작은 물고기 नमस्ते दुनिया สวัสดี ½ ٣٤",
    "one<|user|>\n two <|end|>\nthree<think> four  <mask>five",
]
UNSEEN = ["Zebras 🦓 jump\u200d over\x00 ᚠ 99 quays   ", f"a{SPACE}b " + "n" * 100 + " " + "n" * 101]

CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def gpt4(digits: str, letters: str = r"\p{L}") -> str:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return rf"{CONTRACTION}|{LEAD}{word}+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def cased(digits: str, end: str) -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{end}|{LEAD}{UPPER}+{LOWER}*{end}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def byte_level(pattern: str, behavior: str = "Isolated") -> dict:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = [split | {"invert": behavior == "Removed"}, last]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def bert(lowercase: bool) -> dict:
    steps = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    return {"normalizer": {"type": "BertNormalizer", **steps}, "pre_tokenizer": {"type": "BertPreTokenizer"}}


REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
LLAMA = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE}, REPLACE]}}
SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
GEMMA = {"normalizer": REPLACE, "pre_tokenizer": SPLIT}
METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": False}
WHOLE_WORDS = {"model": {"ignore_merges": True}}

# The name in GGUF, the vocabulary, the steps, the tokens put around a text, and changes to added tokens.
FAMILIES = {
    "llama3": ("llama-bpe", "bytes", byte_level(gpt4("{1,3}")) | WHOLE_WORDS, ["<s>"], {}),
    "smollm3": ("llama-bpe", "bytes", byte_level(gpt4("{1,3}")) | WHOLE_WORDS, [], {}),
    "lfm2": ("dbrx", "bytes", byte_level(gpt4("{1,3}")), ["<s>"], {}),
    "granite4": ("dbrx", "bytes", byte_level(gpt4("{1,3}"), "Removed"), [], {}),
    "qwen3-embedding": ("qwen2", "bytes", byte_level(gpt4("")), [None, "</s>"], {}),
    "qwen35": ("qwen35", "bytes", byte_level(gpt4("", r"\p{L}\p{M}")), [], {}),
    "mistral-nemo": ("tekken", "bytes", byte_level(cased("", "")) | WHOLE_WORDS, ["<s>"], {}),
    "phi4-mini": (
        "gpt-4o",
        "bytes",
        byte_level(cased("{1,3}", CONTRACTION + "?"), "Removed"),
        [],
        {"<|user|>": {"rstrip": True}, "<|end|>": {"rstrip": True}, "<mask>": {"lstrip": True}},
    ),
    "llama2": ("llama", "pieces", LLAMA, ["<s>"], {}),
    "mistral": ("llama", "pieces", {"pre_tokenizer": METASPACE}, ["<s>"], {}),
    "phi3": ("llama", "pieces", LLAMA, [], {"<|user|>": {"rstrip": True}, "<|end|>": {"rstrip": True}}),
    "gemma3": ("llama", "pieces", GEMMA, ["<s>"], {SPACE * 2: {"special": False}}),
    "gemma4": ("gemma4", "pieces", GEMMA, ["<s>"], {"<|turn>": {}}),
    "bert-uncased": ("bert", "words", bert(True), ["<s>", "</s>"], {}),
    "bert-cased": ("bert", "words", bert(False), ["<s>", "</s>"], {}),
}
ADDED = {name: {} for name in ["<unk>", "<s>", "</s>", "<|user|>", "<|end|>", "<mask>"]}
ADDED["<think>"] = {"special": False}


def train(splitter: pre_tokenizers.PreTokenizer, size: int, alphabet: list[str]) -> dict:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text.replace("<", "") for text in TEXTS], trainer)
    return json.loads(tokenizer.to_str())["model"]


def vocabularies() -> dict[str, dict]:
    """Their tokens and merges are words of a string, which keeps the file short."""
    # Trained across words, so that a wrong split gives other tokens.
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    whole = train(unsplit, 520, unsplit.alphabet())
    lines = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    spaced = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(prepend_scheme="never", split=False), lines])
    pieces = train(spaced, 260, [])["vocab"]
    pieces.setdefault(SPACE * 2, len(pieces))
    scores = {piece: -float(index) for piece, index in pieces.items()}
    words = train(pre_tokenizers.BertPreTokenizer(), 170, list("ᄌᆨσοδ"))["vocab"]

    def packed(model: dict, tokens: list[str], merges: list) -> dict:
        parts = [part for merge in merges for part in merge]
        return {"model": model, "tokens": " ".join(tokens), "merges": " ".join(parts)}

    fallback = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>"}
    wordpiece = {"unk_token": "<unk>", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    in_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    return {
        # No merge leads to the last token, so only a look-up of the whole word finds it.
        "bytes": packed({"type": "BPE"}, [*whole["vocab"], "Zebras"], whole["merges"]),
        "pieces": packed(fallback, [*pieces, *in_bytes], generate_merges(pieces, scores)),
        "words": packed({"type": "WordPiece", **wordpiece}, [*words, *("##" + word for word in words)], []),
    }


def assemble(vocabulary: dict, steps: dict, ends: list, changes: dict) -> dict:
    """A tokenizer.json, less the model's vocabulary and merges. Added tokens come first."""
    tokens = [*ADDED, *vocabulary["tokens"].split(" ")]
    tokens += [text for text in changes if text not in tokens]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [
        {"id": tokens.index(text), "content": text} | flags | own for text, own in (ADDED | changes).items()
    ]
    parts = [text and {"SpecialToken": {"id": text, "type_id": 0}} for text in ends]
    single = [part for part in [*parts[:1], {"Sequence": {"id": "A", "type_id": 0}}, *parts[1:]] if part]
    named = {text: {"id": text, "ids": [tokens.index(text)], "tokens": [text]} for text in ends if text}
    return steps | {
        "model": vocabulary["model"] | steps.get("model", {}),
        "added_tokens": added,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [],
            "special_tokens": named,
        },
    }


def complete(outline: dict, vocabulary: dict) -> dict:
    tokens, parts = [*ADDED, *vocabulary["tokens"].split(" ")], vocabulary["merges"].split(" ")
    lists = {"vocab": {text: index for index, text in enumerate(tokens)}}
    if outline["model"]["type"] == "BPE":
        lists["merges"] = list(zip(parts[::2], parts[1::2], strict=True))
    return outline | {"model": outline["model"] | lists}


def digest(ids: list[int]) -> str:
    return hashlib.sha256(str(ids).encode()).hexdigest()[:8]


def family(name: str, known: dict[str, dict]) -> dict:
    gguf_name, kind, *recipe = FAMILIES[name]
    outline = assemble(known[kind], *recipe)
    tokenizer = Tokenizer.from_str(json.dumps(complete(outline, known[kind])))
    # Metaspace adds no space where there is one already. SentencePiece does, and so does GGUF.
    texts = [None if name == "mistral" and "> " in text else text for text in TEXTS + UNSEEN]
    found = [text and digest(tokenizer.encode(text, add_special_tokens=False).ids) for text in texts]
    return {
        "name": gguf_name,
        "vocabulary": kind,
        "outline": json.dumps(outline, ensure_ascii=False, separators=(",", ":")),
        "digests": found,
        "document": digest(tokenizer.encode(TEXTS[0]).ids),
    }


def every_character() -> list[str]:
    """A digest for each 4,096 code points of the planes that are in use."""
    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    digests = []
    for block in [*range(0x34), 0xE0, 0x10F]:
        letters = [chr(code) for code in range(block << 12, (block + 1) << 12) if not 0xD800 <= code < 0xE000]
        digests.append(digest(tokenizer.encode("".join(f"a{letter}b {letter} " for letter in letters)).ids))
    return digests


def main() -> None:
    known = vocabularies()
    results = {
        "source": f"tokenizers {tokenizers.__version__}",
        "texts": TEXTS + UNSEEN,
        "first": list(ADDED),
        "vocabularies": known,
        "families": {name: family(name, known) for name in FAMILIES},
        "everyCharacter": " ".join(every_character()),
    }
    text = json.dumps(results, indent=2, ensure_ascii=False)
    Path(__file__).with_name("tokenizers.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
