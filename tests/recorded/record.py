"""Record what outside programs compute, for the tests to compare with.

Usage: record.py DATA MODELS LLAMA_BIN

DATA is the public test data. MODELS holds 135M-{F16,Q8_0,Q4_0,Q4_K_M}.gguf: SmolLM2-135M-Instruct as
written by the gguf package and llama-quantize. LLAMA_BIN holds llama-perplexity, with ggml in ../lib.
It needs the packages gguf, llama-cpp-python and numpy.
"""

import ctypes
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

TYPES = [
    *["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"],
    *["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "IQ4_NL", "MXFP4"],
    *["Q1_0", "TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M", "NVFP4"],
]
STORY = "Once upon a time, a little dog named Max found a red ball. He took it to the park, and then he"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def random_bytes(count: int) -> np.ndarray:
    state, out = 1, []
    for _ in range(count):
        state = (state * 1664525 + 1013904223) % 2**32
        out.append(state >> 24)
    return np.array(out, dtype=np.uint8)


def dequantize(blocks: np.ndarray, kind: gguf.GGMLQuantizationType, tools: Path) -> np.ndarray:
    """Use the gguf package, or ggml itself for a type that the package lacks."""
    try:
        return gguf.dequantize(blocks, kind)
    except NotImplementedError:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        values = np.empty(len(blocks) // size * weights, dtype=np.float32)
        ggml = ctypes.CDLL(str(tools.parent / "lib/libggml-base.so"))
        ggml[f"dequantize_row_{kind.name.lower()}"](blocks.ctypes, values.ctypes, ctypes.c_int64(len(values)))
        return values


def formats(tools: Path) -> dict:
    decoded = {}
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        with np.errstate(all="ignore"):
            values = dequantize(random_bytes(16384 // weights * size), kind, tools)
            decoded[name] = sha256(np.where(np.isfinite(values), values + 0, 0).astype("<f4").tobytes())
    values = random_bytes(8192).view("<i2").astype(np.float32) / np.float32(9973)
    encoded = {
        name: sha256(gguf.quantize(values, gguf.GGMLQuantizationType[name]).tobytes())
        for name in ["F16", "BF16", "Q8_0", "Q4_0"]
    }
    return {"source": f"gguf {version('gguf')}, ggml b9222", "decoded": decoded, "encoded": encoded}


def write_variant(source: Path, name: str, target: Path) -> None:
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "llama")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = field.contents()
            writer.add_key_value(key, value, *field.types[:2])
    if name == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(2.0)
    if name == "divisors":
        writer.add_tensor("rope_freqs.weight", np.array([1, 1.5, 4, 8], dtype=np.float32))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def top_logprobs(path: Path) -> tuple[int, dict]:
    model = llama_cpp.Llama(str(path), logits_all=True, flash_attn=False, verbose=False)
    tokens = model.tokenize(STORY.encode())
    model.eval(tokens)
    logprobs = model.logits_to_logprobs(model.scores[len(tokens) - 1])
    return len(tokens), {int(token): round(float(logprobs[token]), 4) for token in np.argsort(-logprobs)[:5]}


def perplexity(tools: Path, model: Path, patterns: dict[str, str], *args: str | Path) -> dict:
    command = [tools / "llama-perplexity", "-m", model, *args]
    output = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout
    return {
        name: float(re.findall(pattern + r"\s*([\d.]+)", output)[-1]) for name, pattern in patterns.items()
    }


def llama(data: Path, models: Path, tools: Path, scratch: Path) -> dict:
    text, final = data / "text/wiki.test.raw", {"perplexity": "Final estimate: PPL ="}
    tiny = data / "gguf/stories260K.gguf"
    stories = {
        "prompt": STORY,
        "top": {},
        **perplexity(tools, tiny, final, "-f", text, "-c", "128", "--chunks", "16"),
    }
    for name in ["plain", "linear", "divisors"]:
        write_variant(tiny, name, scratch / f"{name}.gguf")
        stories["promptTokens"], stories["top"][name] = top_logprobs(scratch / f"{name}.gguf")

    smollm2, base = {}, ["--kl-divergence-base", scratch / "logits"]
    compared = {"perplexity": r"Mean PPL\(Q\)\s*:", "kld": r"Mean\s+KLD:", "sameTopPercent": "Same top p:"}
    for name in ["F16", "Q8_0", "Q4_0", "Q4_K_M"]:
        path = models / f"135M-{name}.gguf"
        if name == "F16":
            smollm2[name] = perplexity(tools, path, final, "-f", text, "--chunks", "8", *base)
        else:
            smollm2[name] = perplexity(tools, path, compared, *base, "--kl-divergence")
        tensors = sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name)
        smollm2[name]["tensorsSha256"] = sha256(b"".join(tensor.data.tobytes() for tensor in tensors))
    source = f"llama-perplexity b9222, llama-cpp-python {llama_cpp.__version__}"
    return {"source": source, "stories": stories, "smollm2-135m": smollm2}


def main(data: Path, models: Path, tools: Path) -> None:
    def save(name: str, results: dict) -> None:
        Path(__file__).with_name(name).write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n")

    save("formats.json", formats(tools))
    with tempfile.TemporaryDirectory() as scratch:
        save("llama.json", llama(data, models, tools, Path(scratch)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
