"""Tokenizer files of each kind that published checkpoints have, over the letters a and b."""

import json
from pathlib import Path

from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

VOCABULARY = 64
# The converter makes token 261 RWKV's end of turn.
RWKV_VOCABULARY = 272
Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


def save(folder: Path, tokenizer: Tokenizer, **settings: str) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def byte_level(folder: Path, more: tuple[str, ...] = (), adds_bos: bool = False) -> None:
    vocabulary = {text: id for id, text in enumerate(["a", "b", "ab", "<end>", "Ġ", *more])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 3)])
    if more:
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        tokenizer.add_tokens(["<think>", "</think>"])
    save(folder, tokenizer, eos_token="<end>", pad_token="<end>")


def qwen3_reranker(folder: Path) -> None:
    """It has each character of the reranker's prompt."""
    byte_level(folder, (*'Ċcdefghijklmnopqrstuvwxyz.:"<>DGIJNQ', "yes", "no"))


def wordpiece(folder: Path) -> None:
    special = {name: f"[{name.upper()}]" for name in ["pad", "unk", "cls", "sep", "mask"]}
    texts = [*special.values(), "a", "b", "ab", "##a", "##b", "##ab"]
    tokenizer = Tokenizer(models.WordPiece({text: id for id, text in enumerate(texts)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.add_special_tokens(list(special.values()))
    save(folder, tokenizer, tokenizer_class="BertTokenizer", **{f"{k}_token": v for k, v in special.items()})


def sentencepiece(file: Path, special: list[str], count: int, is_unigram: bool) -> list[tuple[str, float]]:
    """Writes a model of `count` pieces, and gives those that are not special, with their scores."""
    texts = ["ab", "▁a", "▁ab", "ba", "a", "b", "▁"]
    texts += [chr(0x4E00 + index) for index in range(count - len(special) - len(texts))]
    pieces = [(text, -1 - 0.37 * rank**0.5) for rank, text in enumerate(texts)]
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.UNIGRAM if is_unigram else model.trainer_spec.BPE
    for text in special:
        model.pieces.add(piece=text, type=Piece.UNKNOWN if text == "<unk>" else Piece.CONTROL)
    for text, score in pieces:
        model.pieces.add(piece=text, score=score)
    file.write_bytes(model.SerializeToString())
    return pieces


def gemma(folder: Path, markers: tuple[str, ...] = (), has_model: bool = True) -> None:
    """Gemma 4 has no SentencePiece model."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", *markers]
    pieces = sentencepiece(folder / "tokenizer.model", special, VOCABULARY, is_unigram=False)
    if not has_model:
        (folder / "tokenizer.model").unlink()
    vocabulary = {text: id for id, text in enumerate(special + [text for text, _ in pieces])}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [("a", "b"), ("▁", "a"), ("▁", "ab"), ("▁a", "b"), ("b", "a")])
    )
    tokenizer.model.byte_fallback = True
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>", special_tokens=[("<bos>", 2), ("<eos>", 1)]
    )
    tokenizer.add_special_tokens(special)
    save(folder, tokenizer, **{f"{text[1:-1]}_token": text for text in special[:4]})


def xlm_roberta(folder: Path) -> None:
    pieces = sentencepiece(folder / "sentencepiece.bpe.model", ["<unk>", "<s>", "</s>"], VOCABULARY - 2, True)
    special = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    scored = [*((text, 0.0) for text in special.values()), *pieces, ("<mask>", 0.0)]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    special |= {"cls": "<s>", "sep": "</s>", "mask": "<mask>"}
    tokenizer.add_special_tokens(list(special.values()))
    save(folder, tokenizer, **{f"{name}_token": text for name, text in special.items()})


def rwkv(folder: Path) -> None:
    texts = [*(bytes([byte]) for byte in range(256)), b"aa", b"ab", b"ba", b"bb", b"\n\n"]
    lines = (f"{id} {text!r} {len(text)}\n" for id, text in enumerate(texts, 1))
    (folder / "rwkv_vocab_v20230424.txt").write_text("".join(lines))
