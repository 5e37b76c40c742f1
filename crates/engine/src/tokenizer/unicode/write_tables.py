"""Write tables.rs from what Hugging Face's `tokenizers` package does to each character.

Its regular expressions and its BERT rules follow different versions of Unicode, so no one published
table would agree with both.
"""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer, Split

LETTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
HANGUL = range(0xAC00, 0xD7A4)
# In the order of their bits in mod.rs.
CATEGORIES = [r"\p{Lu}\p{Lt}", r"\p{Ll}", r"\p{Lm}\p{Lo}", r"\p{M}", r"\p{N}", r"\p{P}"]


def normaliser(step: str) -> BertNormalizer:
    steps = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
    return BertNormalizer(**{name: name == step for name in steps})


CLEAN, IDEOGRAPHS, ACCENTS = map(normaliser, ["clean_text", "handle_chinese_chars", "strip_accents"])


def members(category: str) -> set[str]:
    pieces = Split(tokenizers.Regex(f"[^{category}]+"), "removed").pre_tokenize_str("".join(LETTERS))
    return {letter for piece, _ in pieces for letter in piece}


def bert_classes(letter: str) -> list[bool]:
    words = BertPreTokenizer().pre_tokenize_str(IDEOGRAPHS.normalize_str(f"a{letter}a"))
    return [not CLEAN.normalize_str(letter), not ACCENTS.normalize_str(letter), len(words) == 3]


def runs() -> Iterator[int]:
    categories, previous = [members(category) for category in CATEGORIES], None
    for letter in LETTERS:
        flags = [letter in category for category in categories] + bert_classes(letter)
        classes = sum(flag << bit for bit, flag in enumerate(flags))
        if classes != previous:
            yield ord(letter) << 9 | classes
        previous = classes


def bases() -> Iterator[str]:
    for letter in LETTERS:
        stripped = ACCENTS.normalize_str(letter)
        if stripped != letter and ord(letter) not in HANGUL:
            yield from (f"\\u{{{ord(letter):x}}}\\u{{{ord(base):x}}}" for base in stripped)


def lines(items: list[str]) -> list[str]:
    return textwrap.wrap(" ".join(items), 106, initial_indent="    ", subsequent_indent="    ")


def main() -> None:
    pairs = ["    " + line.replace(" ", "") + "\\" for line in lines(list(bases()))]
    source = [
        f"//! Written by `write_tables.py`, with tokenizers {tokenizers.__version__}.",
        "",
        "/// The first character of each run of like characters, above nine bits for their classes.",
        "#[rustfmt::skip]",
        "pub const RUNS: &[u32] = &[",
        *lines([f"{run:#x}," for run in runs()]),
        "];",
        "",
        "/// Pairs of a character and a part of its canonical decomposition that is no accent.",
        'pub const BASES: &str = "\\',
        *pairs,
        '";',
    ]
    Path(__file__).with_name("tables.rs").write_text("\n".join(source) + "\n")


if __name__ == "__main__":
    main()
