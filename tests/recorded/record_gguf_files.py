"""Record tiny files as llama.cpp's converter writes them, and what llama.cpp and transformers make of them.

Usage: record_gguf_files.py LLAMA_CPP OUTPUT [NAME ...]

LLAMA_CPP is the folder vendor/llama.cpp in the source of llama-cpp-python. The files are left in OUTPUT.
It needs that package, and torch, transformers, sentence-transformers, sentencepiece, protobuf and rwkv.

A file's header is recorded, and its tensors come from a hash, which the tests repeat. So the checkpoint is
worked out from the file: see `invert`.
"""

import base64
import hashlib
import json
import math
import os
import re
import sys
import tempfile
import zlib
from pathlib import Path

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
os.environ |= {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0"}

import conversion
import gguf
import llama_cpp
import numpy as np
import rwkv.model
import safetensors.numpy
import sentence_transformers
import torch
import transformers
from record_architectures import CONTEXT, listing, sample, sequences, weights
from tiny_checkpoints import CHECKPOINTS, Checkpoint

Tensors = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
# The first is a reranker's query, and the others are its documents.
TEXTS = ["ab a", "b", "ba ab aab b abba a bb ab ba a b", "aabb bab"]
# `minnow convert` has no family for these.
NOT_CONVERTED = ("granitehybrid", "falcon-h1", "jamba", "rwkv7", "qwen2-scales")
MAIN = "model.safetensors"


def rwkv_shapes(config: dict) -> Shapes:
    """The tensors of its author's checkpoints."""
    size, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_size"]
    layer: Shapes = {f"att.{name}.weight": (size, size) for name in ["receptance", "key", "value", "output"]}
    layer |= {f"att.x_{letter}": (1, 1, size) for letter in "rwkvag"}
    layer |= {f"att.{name}": (1, 1, size) for name in ["w0", "a0", "v0", "k_k", "k_a"]}
    for letter, rank in zip("wavg", ["decay", "iclr", "value_residual_mix", "gate"], strict=True):
        layer[f"att.{letter}1"] = (size, config[f"lora_rank_{rank}"])
        layer[f"att.{letter}2"] = (config[f"lora_rank_{rank}"], size)
    layer |= {"att.r_k": (size // head, head), "ffn.x_k": (1, 1, size)}
    layer |= {"ffn.key.weight": (hidden, size), "ffn.value.weight": (size, hidden)}
    layer |= {f"{norm}.{part}": (size,) for norm in ["ln1", "ln2", "att.ln_x"] for part in ["weight", "bias"]}
    shapes = {f"blocks.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {
        f"{norm}.{part}": (size,) for norm in ["blocks.0.ln0", "ln_out"] for part in ["weight", "bias"]
    }
    return shapes | dict.fromkeys(["emb.weight", "head.weight"], (config["vocab_size"], size))


def rwkv_hub_name(name: str) -> str:
    ends = {"emb.": "model.embeddings.", "head.": "lm_head.", "ln_out.": "model.norm."}
    for old, new in (ends | {"blocks.": "model.blocks.", ".att.": ".attention.", "ln0": "pre_norm"}).items():
        name = name.replace(old, new)
    return name


def model_class(checkpoint: Checkpoint) -> type:
    return getattr(transformers, checkpoint.architecture.replace("Bidirectional", ""))


def write_settings(checkpoint: Checkpoint, folder: Path) -> Shapes:
    """Writes all but the weights, and gives their shapes. A Dense module's weight is named by its folder."""
    config = checkpoint.config | {"architectures": [checkpoint.architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint.tokenizer(folder)
    if config["model_type"] == "rwkv7":
        return {rwkv_hub_name(name): shape for name, shape in rwkv_shapes(config).items()}
    with tempfile.TemporaryDirectory() as random:
        model_class(checkpoint)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(random)
        saved = safetensors.numpy.load_file(Path(random, MAIN))
    shapes = {name: values.shape for name, values in saved.items() if not name.startswith("pooler.")}
    if config["model_type"] in ("gemma3", "lfm2_vl"):
        # Published checkpoints have a level that transformers no longer writes.
        shapes = {
            re.sub(r"tower\.(vision_model\.)?", "tower.vision_model.", name): shapes[name] for name in shapes
        }
    if checkpoint.pooling in (None, "rank"):
        return shapes
    pooling = {"word_embedding_dimension": config["hidden_size"], "pooling_mode": checkpoint.pooling}
    modules = {"1_Pooling": pooling}
    for index, (inputs, outputs) in enumerate(zip(checkpoint.dense, checkpoint.dense[1:], strict=False), 2):
        linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        modules[f"{index}_Dense"] = {"in_features": inputs, "out_features": outputs} | linear
        shapes[f"{index}_Dense"] = (outputs, inputs)
    for path, settings in modules.items():
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(settings))
    listed = [
        {
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}",
        }
        for index, path in enumerate(["", *modules])
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    return shapes


def converter_of(checkpoint: Checkpoint, folder: Path, file: Path) -> conversion.ModelBase:
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: checkpoint.pre_tokenizer
    is_projector = file.name == "mmproj.gguf"
    inner = [] if is_projector else checkpoint.config.get("text_config", {}).get("architectures", [])
    kind = conversion.get_model_class([*inner, checkpoint.architecture][0], mmproj=is_projector)
    # These are shared between its instances.
    kind.module_paths, kind.lerp_weights = [], {}
    kind.no_mtp = kind.supports_mtp_export
    return kind(
        folder, gguf.LlamaFileType.ALL_F32, file, eager=True, sentence_transformers_dense_modules=True
    )


def convert(
    checkpoint: Checkpoint,
    folder: Path,
    tensors: Tensors,
    files: list[Path],
    scales: Tensors | None = None,
    is_probe: bool = False,
) -> Tensors:
    """Writes the checkpoint's weights, and runs the converter. Gives the files' tensors."""
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    for name in [name for name in tensors if name.endswith("_Dense")]:
        safetensors.numpy.save_file({"linear.weight": tensors.pop(name)}, folder / name / MAIN)
    safetensors.numpy.save_file(tensors, folder / MAIN, {"format": "pt"})
    for file in files:
        converter = converter_of(checkpoint, folder, file)
        if is_probe:
            converter.tensor_force_quant = lambda *_: False
        if checkpoint.architecture == "BertForSequenceClassification":
            # The converter drops the pooler, though the classifier was trained on its output. llama.cpp runs it.
            for part in ["weight", "bias"]:
                pooler = torch.tensor(tensors[f"bert.pooler.dense.{part}"])
                converter.model_tensors[f"classifier.dense.{part}"] = pooler.clone
        for name, values in (scales or {}).items():
            converter.gguf_writer.add_tensor(name, values)
        converter.write()
    return {tensor.name: np.array(tensor.data) for file in files for tensor in gguf.GGUFReader(file).tensors}


def centre_and_spread(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Far enough from their neutral values that every weight matters, and with activations near 1."""
    special = checkpoint.spreads | {
        "put_min": (-1.4, 0.3),
        "put_max": (1.4, 0.3),
        "std_bias": (0.0, 8.0),
        "scale$": (1.1, 0.6),
        r"ssm_a$": (-0.6, 0.55),
        r"ssm_dt\.bias": (-1.0, 1.0),
        r"ssm_d$|mix_k_[ka]": (0.8, 0.6),
        "lerp": (0.5, 0.5),
        "mix_r_k|exp_probs_b": (0.0, 0.3),
        r"mix_[wav]0|\.bias": (0.0, 1.0),
        r"norm(_2)?(\.weight)?$|mix_ln|\.ln\d|post_ln": (1.1, 0.6),
        r"v\.position": (0.0, 1.5),
    }
    for pattern, found in special.items():
        if re.search(pattern, name):
            return found
    size = 1.5 if re.search(r"attn_(q|k|qkv)\.|_embd|gate_inp", name) else 1
    size *= 2 if "token_types" in name or "cls.output" in name else 1
    inputs = math.prod(shape[1:]) if "patch" in name else shape[-1]
    return 0.0, round(size * math.sqrt(3 / inputs), 3)


def from_hash(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> np.ndarray:
    return weights(name, shape, *centre_and_spread(checkpoint, name, shape))


def scales_of(checkpoint: Checkpoint, name: str, values: np.ndarray) -> Tensors:
    """The factors that an NVFP4 file has beside a layer's matrix. The first multiplies its output."""
    is_scaled = checkpoint.has_scales and name.startswith("blk.") and values.ndim == 2
    names = [name.replace("weight", part) for part in ["scale", "input_scale"] if is_scaled]
    return {name: from_hash(checkpoint, name, (1,)) for name in names}


def scaled(checkpoint: Checkpoint, name: str, values: np.ndarray) -> np.ndarray:
    return values * next(iter(scales_of(checkpoint, name, values).values()), 1)


def invert(
    checkpoint: Checkpoint, folder: Path, shapes: Shapes, files: list[Path]
) -> tuple[Tensors, Tensors]:
    """Gives the files' weights, from the hash, and the checkpoint that converts to them.

    Each value that the converter writes is a scale times one of the checkpoint's, plus an offset, if A_log
    is thought of as A. Converting zeros gives the offsets, ones the scales, and 1, 2, 3 … the places.
    """
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def unflatten(values: np.ndarray) -> Tensors:
        parts = zip(shapes.items(), np.split(values, ends[:-1]), strict=True)
        tensors = {name: part.reshape(shape) for (name, shape), part in parts}
        with np.errstate(divide="ignore"):
            return tensors | {name: np.log(tensors[name]) for name in tensors if name.endswith("A_log")}

    probes = [np.zeros(ends[-1]), np.ones(ends[-1]), 1.0 + np.arange(ends[-1])]
    zeros, ones, counted = (convert(checkpoint, folder, unflatten(x), files, is_probe=True) for x in probes)
    wanted, values = {}, np.zeros(ends[-1])
    # A value that is written twice follows its last use: RWKV's first layer has copies that nothing reads.
    for name, offset in zeros.items():
        scale = ones[name].astype(np.float64) - offset
        if scale.any():
            wanted[name] = from_hash(checkpoint, name, offset.shape)
            places = np.rint((counted[name] - offset) / scale).astype(int) - 1
            values[places] = (scaled(checkpoint, name, wanted[name]) - offset) / scale
    return wanted, unflatten(values)


def record_file(checkpoint: Checkpoint, file: Path, wanted: Tensors) -> dict:
    """Undoes the converter's rounding, and gives what the tests need to write the same file."""
    reader = gguf.GGUFReader(file, "r+")
    described, constants = {}, {}
    for tensor in reader.tensors:
        name, shape = tensor.name, tensor.data.shape
        if name not in wanted:
            constants[name] = " ".join(map(str, tensor.data))
            continue
        if not re.match(r"blk\.0\.time_mix_v\d", name):
            expected = scaled(checkpoint, name, wanted[name]).astype(tensor.data.dtype)
            np.testing.assert_allclose(tensor.data, expected, atol=1e-6, err_msg=name)
        tensor.data[...] = wanted[name]
        described[name] = (shape, *centre_and_spread(checkpoint, name, shape))
    reader.data.flush()
    written = file.read_bytes()
    return {
        "header": base64.b64encode(zlib.compress(written[: reader.data_offset], 9)).decode(),
        "tensors": listing(described),
        "sha256": hashlib.sha256(written).hexdigest(),
    } | ({"constants": constants} if constants else {})


def write_files(
    checkpoint: Checkpoint, folder: Path, shapes: Shapes, files: list[Path]
) -> tuple[list[dict], Tensors]:
    """Gives each file's record, and the checkpoint's tensors."""
    wanted, tensors = invert(checkpoint, folder, shapes, files)
    scales = {k: v for name in wanted for k, v in scales_of(checkpoint, name, wanted[name]).items()}
    convert(checkpoint, folder, tensors, files, scales)
    return [record_file(checkpoint, file, wanted | scales) for file in files], tensors


def record_conversion(checkpoint: Checkpoint, folder: Path, shapes: Shapes) -> dict:
    """A checkpoint from the hash, and a digest of the tensors that the converter makes of it."""
    described = {name: (shape, 0.0, 0.5) for name, shape in shapes.items()}
    tensors = {name: weights(name, *description) for name, description in described.items()}
    digest = hashlib.sha256()
    for name, values in sorted(convert(checkpoint, folder, tensors, [folder / "other.gguf"]).items()):
        # The top half of each value, since an exponential's last bit depends on the library.
        digest.update(name.encode() + values.ravel().view(np.uint16)[1::2].tobytes())
    settings = [*folder.glob("*config.json"), *folder.glob("*/config.json"), *folder.glob("modules.json")]
    files = {str(path.relative_to(folder)): path.read_text() for path in sorted(settings)}
    files["tokenizer.json"] = json.dumps(json.loads((folder / "tokenizer.json").read_text()))
    return {"files": files, "tensors": listing(described), "sha256": digest.hexdigest()}


def by_rwkv(checkpoint: Checkpoint, folder: Path, tensors: Tensors) -> np.ndarray:
    names = rwkv_shapes(checkpoint.config)
    torch.save(
        {name: torch.tensor(tensors[rwkv_hub_name(name)]).float() for name in names}, folder / "rwkv.pth"
    )
    model = rwkv.model.RWKV(str(folder / "rwkv"), "cpu fp32")
    return torch.cat([model.forward(tokens, None, True)[0] for tokens in sequences()]).log_softmax(-1).numpy()


def adjust(checkpoint: Checkpoint, model: torch.nn.Module) -> None:
    if checkpoint.architecture == "Lfm2BidirectionalModel":
        # Its published code is not in transformers. It has no causal mask, and centres the convolution.
        model.config.is_causal = False

        def centred(conv: torch.nn.Conv1d, rows: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return torch.conv1d(rows, conv.weight, padding="same", groups=conv.groups)

        sys.modules[type(model).__module__].causal_conv1d_forward = centred


def by_transformers(
    checkpoint: Checkpoint, folder: Path, has_segments: bool = True
) -> tuple[np.ndarray, list[list[float]]]:
    """The rows of the sequences, each through any head; and the embeddings or scores of the texts."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model, loading = model_class(checkpoint).from_pretrained(folder, output_loading_info=True, **options)
    assert not loading["unexpected_keys"] and all("pooler" in name for name in loading["missing_keys"])
    adjust(checkpoint, model.eval())

    def rows(of: torch.nn.Module) -> torch.Tensor:
        inputs = ({"input_ids": torch.tensor([tokens])} for tokens in sequences())
        if checkpoint.config["model_type"] == "xlm-roberta":
            # It would not count the padding token, which is in the sequences.
            inputs = (x | {"position_ids": 2 + torch.arange(x["input_ids"].numel())[None]} for x in inputs)
        if checkpoint.architecture == "BertForSequenceClassification" and has_segments:
            # Each sequence has one [SEP], which is token 3, and its tokens ascend.
            inputs = (x | {"token_type_ids": (x["input_ids"] > 3).long()} for x in inputs)
        return torch.cat([of(**x)[0][0] for x in inputs])

    if checkpoint.pooling is None:
        return rows(model).log_softmax(-1).numpy(), []
    if checkpoint.pooling != "rank":
        embedder = sentence_transformers.SentenceTransformer(str(folder), model_kwargs=options)
        adjust(checkpoint, embedder[0].auto_model)
        dense = torch.nn.Sequential(*(module.linear for module in list(embedder)[2:]))
        vectors = embedder.encode(TEXTS, batch_size=1, normalize_embeddings=True)
        return dense(rows(model.base_model)).numpy(), vectors.tolist()
    if checkpoint.architecture == "Qwen3ForCausalLM":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        labels = tokenizer.convert_tokens_to_ids(["yes", "no"])
        field = gguf.GGUFReader(folder / "model.gguf").fields["tokenizer.chat_template.rerank"]
        prompts = (field.contents().format(query=TEXTS[0], document=text) for text in TEXTS[1:])
        last = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1, labels] for prompt in prompts]
        return rows(model)[:, labels].numpy(), [[float(yes - no)] for yes, no in last]
    ranker = sentence_transformers.CrossEncoder(str(folder), model_kwargs=options)
    scores = ranker.predict([(TEXTS[0], text) for text in TEXTS[1:]], activation_fn=torch.nn.Identity())
    pooler = model.base_model.pooler or torch.nn.Identity()
    return model.classifier(pooler(rows(model.base_model)[:, None])).numpy(), scores[:, None].tolist()


def exact_settings() -> llama_cpp.llama_context_params:
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, 1, 1
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return settings


def decode(context: llama_cpp.llama_context_p, rows: list[int] | np.ndarray, position: int = 0) -> None:
    """Runs tokens, or a matrix of embeddings, with an output for each."""
    width = 0 if isinstance(rows, list) else rows.shape[1]
    batch = llama_cpp.llama_batch_init(len(rows), width, 1)
    batch.n_tokens = len(rows)
    for at, value in enumerate(np.ravel(rows).tolist()):
        (batch.embd if width else batch.token)[at] = value
    for at in range(len(rows)):
        batch.pos[at], batch.logits[at], batch.n_seq_id[at], batch.seq_id[at][0] = position + at, True, 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    llama_cpp.llama_batch_free(batch)


def by_llama_cpp(checkpoint: Checkpoint, file: Path, width: int, pools: bool) -> np.ndarray:
    """Each row of the sequences, or with `pools` one for each sequence."""
    model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
    assert model, f"llama.cpp refuses {file}"
    settings = exact_settings()
    settings.embeddings = checkpoint.pooling is not None
    if not pools:
        settings.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
    elif checkpoint.pooling == "rank":
        settings.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    read = llama_cpp.llama_get_embeddings_ith if settings.embeddings else llama_cpp.llama_get_logits_ith
    rows = []
    for tokens in sequences():
        context = llama_cpp.llama_init_from_model(model, settings)
        decode(context, tokens)
        if pools:
            rows.append(llama_cpp.llama_get_embeddings_seq(context, 0)[:width])
        else:
            rows += (read(context, at)[:width] for at in range(len(tokens)))
        llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return np.array(rows) if checkpoint.pooling else torch.tensor(rows).log_softmax(-1).numpy()


def pooled(checkpoint: Checkpoint, rows: np.ndarray) -> np.ndarray:
    parts = np.split(rows, np.cumsum([len(tokens) for tokens in sequences()])[:-1])
    if checkpoint.architecture == "Qwen3ForCausalLM":
        return torch.tensor(np.array([part[-1] for part in parts])).softmax(-1).numpy()
    return np.array([part[0] if checkpoint.pooling == "rank" else part.mean(0) for part in parts])


def thousandths(rows: np.ndarray) -> str:
    return " ".join(str(round(1000 * float(value))) for value in np.ravel(rows))


def record(name: str, folder: Path, output: Path) -> dict:
    checkpoint, file = CHECKPOINTS[name], folder / "model.gguf"
    shapes = write_settings(checkpoint, folder)
    [result], tensors = write_files(checkpoint, folder, shapes, [file])
    (output / f"{name}.gguf").write_bytes(file.read_bytes())
    if checkpoint.config["model_type"] == "rwkv7":
        expected, texts = by_rwkv(checkpoint, folder, tensors), []
    else:
        expected, texts = by_transformers(checkpoint, folder)
    result["transformers"] = sample(expected)
    # llama.cpp runs a head only after pooling.
    has_head = checkpoint.pooling == "rank" or bool(checkpoint.dense)
    other = by_llama_cpp(checkpoint, file, expected.shape[1], pools=has_head)
    result |= {"llama.cpp pooled": thousandths(other)} if has_head else {"llama.cpp": sample(other)}
    if checkpoint.architecture == "BertForSequenceClassification":
        # llama.cpp puts every token in the first segment.
        expected, _ = by_transformers(checkpoint, folder, has_segments=False)
    difference = np.abs((pooled(checkpoint, expected) if has_head else expected) - other).max()
    print(f"{name}: they differ by {difference:.4f}", file=sys.stderr)
    if texts:
        result["texts"] = thousandths(np.array(texts))
    if not name.startswith(NOT_CONVERTED):
        result["checkpoint"] = record_conversion(checkpoint, folder, shapes)
    return result


def main(output: Path, names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    llama_cpp._logger.set_verbose(False)
    path = Path(__file__).with_name("gguf_files.json")
    models = json.loads(path.read_text())["models"] if names and path.exists() else {}
    for name in names or CHECKPOINTS:
        with tempfile.TemporaryDirectory() as parent:
            Path(parent, name).mkdir()
            models[name] = record(name, Path(parent, name), output)
        packages = [llama_cpp, transformers, sentence_transformers]
        source = ", ".join(f"{package.__name__} {package.__version__}" for package in packages)
        ordered = {name: models[name] for name in CHECKPOINTS if name in models}
        path.write_text(json.dumps({"source": source, "texts": TEXTS, "models": ordered}, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[3:])
