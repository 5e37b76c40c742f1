"""Record what transformers and llama.cpp compute for a tiny random model of each architecture.

Usage: record_architectures.py MINNOW LLAMA_BIN

MINNOW is the command, whose converted files llama.cpp runs. LLAMA_BIN holds llama-server.
It needs the packages torch and transformers. The weights come from a hash, which the tests repeat.
"""

import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import transformers

VOCABULARY = 64
CONTEXT = 256
# Sequence n has the tokens n, n + 1, …
LENGTHS = [44, 7, 19]
COLUMNS = 3
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    "added_tokens": [{"id": 3, "content": "<end>", "special": True}],
    "pre_tokenizer": {"type": "ByteLevel"},
}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rope_theta": 100.0,
    "pad_token_id": 3,
    "bos_token_id": 3,
    "eos_token_id": 3,
}
LOCAL, FULL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 30.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
}


def phi3(original: int, pairs: int) -> dict:
    factors = {"short_factor": 0.4, "long_factor": 2.0}
    scaling = {name: [1.5 + step * pair for pair in range(pairs)] for name, step in factors.items()}
    return {
        "model_type": "phi3",
        "original_max_position_embeddings": original,
        "partial_rotary_factor": pairs / 8,
        "rope_scaling": {"type": "longrope", **scaling},
    }


# In the form of published checkpoints.
CONFIGS = {
    "llama-3.2": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "granite": {
        "model_type": "granite",
        "attention_multiplier": 0.4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.5,
    },
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3-yarn": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
    },
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    "qwen35": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "head_dim": 32,
        "full_attention_interval": 3,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "gemma2": GEMMA | {"model_type": "gemma2", "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "query_pre_attn_scalar": 16,
        "sliding_window_pattern": 3,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [LOCAL, LOCAL, FULL, LOCAL, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4-large": GEMMA4
    | {
        "layer_types": [LOCAL, FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "phi3-long": phi3(original=4, pairs=8),
    "phi4-mini": phi3(original=CONTEXT, pairs=6) | {"tie_word_embeddings": True},
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_ff_dim": 128,
        "block_multiple_of": 32,
    },
    "bert": {"model_type": "bert", "num_key_value_heads": 4, "max_position_embeddings": CONTEXT},
}


def centre_and_spread(config: dict, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Far enough from their neutral values that every weight matters, and with activations near 1."""
    kind = config["model_type"]
    if name.endswith(("A_log", "dt_bias")):
        return -1.0, 1.0
    if name.endswith("bias"):
        return 0.0, 1.0
    if len(shape) == 1:
        is_shifted = kind in ("gemma2", "gemma3_text", "qwen3_5_text") and "linear_attn" not in name
        # Gemma 4 does not scale its scores.
        size = 0.6 if kind == "gemma4_text" and re.search("[qk]_norm|scalar", name) else 1.1
        return round(size - is_shifted, 2), round(0.55 * size, 2)
    size = 1.5 if re.search("[qk]_proj|query|key|embed", name) else 1
    # Long rope makes up for this.
    size *= 0.6 if "qkv_proj" in name else 1
    return 0.0, round(size * math.sqrt(3 / shape[-1]), 3)


def weights(name: str, shape: tuple[int, ...], centre: float, spread: float) -> np.ndarray:
    bits = np.arange(math.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits += np.uint32(zlib.crc32(name.encode()))
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (centre + spread * ((bits >> 8) / 2**23 - 1)).astype(np.float32).reshape(shape)


def listing(tensors: dict[str, tuple[tuple[int, ...], float, float]]) -> dict[str, str]:
    """For each name, shape, centre and spread, the layers that have such a tensor."""
    listed: dict[str, str] = {}
    for name, (shape, centre, spread) in tensors.items():
        layer = re.search(r"\.(\d+)\.", name)
        pattern = name.replace(layer[0], ".#.", 1) if layer else name
        key = f"{pattern} {'x'.join(map(str, shape))} {centre} {spread}"
        listed[key] = listed.get(key, "") + (layer[1] if layer else "0")
    return listed


def build(config: dict, folder: Path) -> tuple[torch.nn.Module, dict]:
    """Writes a checkpoint. Gives its model, and the layers that have each tensor."""
    kind = transformers.AutoModel if config["model_type"] == "bert" else transformers.AutoModelForCausalLM
    (folder / "config.json").write_text(json.dumps(config))
    kind.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder / "random")
    random = safetensors.numpy.load_file(folder / "random/model.safetensors")
    described = {name: (x.shape, *centre_and_spread(config, name, x.shape)) for name, x in random.items()}
    tensors = {name: weights(name, *description) for name, description in described.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), listing(described)


def sequences() -> Iterator[list[int]]:
    for first, length in enumerate(LENGTHS):
        yield [(first + position) % VOCABULARY for position in range(length)]


def by_transformers(model: torch.nn.Module) -> np.ndarray:
    with torch.no_grad():
        outputs = [model(torch.tensor([tokens])) for tokens in sequences()]
    rows = [out.logits.log_softmax(-1) if "logits" in out else out.last_hidden_state for out in outputs]
    return torch.cat(rows, dim=1)[0].numpy()


@contextmanager
def llama_server(tools: Path, model: Path, *options: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = ["--host", "127.0.0.1", "--port", str(port), "-c", str(CONTEXT), "-np", "1", "-t", "1"]
    command = [tools / "llama-server", "-m", model, "--device", "none", *EXACT, *settings, *options]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except urllib.error.URLError:
                    time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(log.read()[-2000:])
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def post(url: str, body: dict) -> dict:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def by_llama_cpp(tools: Path, model: Path, embeds: bool, *options: str) -> np.ndarray:
    rows = []
    options += ("--embeddings", "--pooling", "none") if embeds else ()
    with llama_server(tools, model, *options) as url:
        for tokens in sequences():
            if embeds:
                rows += post(f"{url}/embeddings", {"input": tokens})[0]["embedding"]
                continue
            for end in range(1, len(tokens) + 1):
                body = {"prompt": tokens[:end], "n_predict": 1, "n_probs": VOCABULARY, "cache_prompt": False}
                # It reports nothing for a token with no text.
                reply = post(f"{url}/completion", body | {"logit_bias": [[0, 100]]})
                top = reply["completion_probabilities"][0]["top_logprobs"]
                rows.append([entry["logprob"] for entry in sorted(top, key=lambda entry: entry["id"])])
    return np.array(rows)


def sample(rows: np.ndarray) -> str:
    """A few columns of each row, in thousandths."""
    picked = (row[(7 * index + 23 * k) % len(row)] for index, row in enumerate(rows) for k in range(COLUMNS))
    return " ".join(str(round(1000 * float(value))) for value in picked)


def record(name: str, minnow: Path, tools: Path, folder: Path) -> dict:
    config = COMMON | CONFIGS[name]
    model, tensors = build(config, folder)
    file = folder / "model.gguf"
    subprocess.run([minnow, "convert", folder, "-o", file, "--type", "f32"], check=True, capture_output=True)
    expected, other = by_transformers(model), by_llama_cpp(tools, file, config["model_type"] == "bert")
    if config["model_type"] == "mistral":
        # llama.cpp has no window for this architecture.
        other = other[: config["sliding_window"]]
    print(f"{name}: they differ by {np.abs(expected[: len(other)] - other).max():.4f}", file=sys.stderr)
    return {
        "config": CONFIGS[name],
        "tensors": tensors,
        "transformers": sample(expected),
        "llama.cpp": sample(other),
    }


def main(minnow: Path, tools: Path) -> None:
    transformers.logging.disable_progress_bar()
    models = {}
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            models[name] = record(name, minnow, tools, Path(folder))
    results = {
        "source": f"transformers {transformers.__version__}, llama-server b9222",
        "context": CONTEXT,
        "lengths": LENGTHS,
        "columns": COLUMNS,
        "common": COMMON,
        "tokenizer": TOKENIZER,
        "models": models,
    }
    Path(__file__).with_name("architectures.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
