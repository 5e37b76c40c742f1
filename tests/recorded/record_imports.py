"""Record small checkpoints that each quantisation library writes, and the weights that it reads back.

Usage: record_imports.py MINNOW

It needs what record_architectures.py does, and the packages gguf, gptqmodel, autoawq, zstandard,
compressed-tensors and bitsandbytes. All run on the CPU. It first converts a wider checkpoint of each kind,
and compares every matrix. The tests get two matrices of a tiny one.
"""

import base64
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from record_architectures import COMMON, CONFIGS, TOKENIZER, VOCABULARY, build

Weights = dict[str, torch.Tensor]
# Reads the first folder, writes the second, and gives each matrix as the library unpacks it.
Quantiser = Callable[[Path, Path], Weights]

TINY = COMMON | CONFIGS["llama-3.2"]
WIDER = TINY | {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
KEPT = ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"]
LIBRARIES = ["gptqmodel", "autoawq", "compressed-tensors", "bitsandbytes"]


def load(folder: Path, dtype: torch.dtype = torch.float16, **options: object) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def projections(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def by_gptqmodel(source: Path, target: Path, **settings: object) -> Weights:
    # Its default is too few on two cores.
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**{"bits": 4, "group_size": 32, "desc_act": False, "device": "cpu"} | settings)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    tokens = torch.randint(VOCABULARY, (8, 1, 256), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens])
    model.save(str(target))
    saved = GPTQModel.load(str(target), device="cpu", dtype=torch.float16, backend=BACKEND.TORCH)
    return {name: module.dequantize_weight().T for name, module in projections(saved.model).items()}


def by_autoawq(source: Path, target: Path) -> Weights:
    """Its own rounding and packing. Its search for scales needs an older transformers."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, config, unpacked = load(source), AwqConfig(q_group_size=32, w_bit=4), {}
    rounder = AwqQuantizer.__new__(AwqQuantizer)
    rounder.group_size, rounder.w_bit, rounder.zero_point = 32, 4, True
    for name, linear in projections(model).items():
        linear.weight.data, scales, zeros = rounder.pseudo_quantize_tensor(linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
        model.set_submodule(name, packed)
        unpacked[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(target)
    return unpacked


def by_compressed_tensors(source: Path, target: Path, **settings: object) -> Weights:
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, weights = load(source), quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in projections(model).values():
        groups = module.weight.data.view(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
        module.weight_scale.data.copy_(scale)
        if not weights.symmetric:
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(str(target))
    compressor.decompress_model(model)
    return {name: module.weight.data for name, module in projections(model).items()}


def by_bitsandbytes(source: Path, target: Path, kind: str, is_double: bool) -> Weights:
    from bitsandbytes.functional import dequantize_4bit

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_double
    )
    load(source, torch.float32, quantization_config=config, device_map="cpu").save_pretrained(target)
    saved = projections(load(target, torch.float32, device_map="cpu"))
    return {name: dequantize_4bit(it.weight.data, it.weight.quant_state) for name, it in saved.items()}


QUANTISERS: dict[str, Quantiser] = {
    "gptq": by_gptqmodel,
    "gptq-asymmetric": partial(by_gptqmodel, sym=False),
    "gptq-v2-2-bit": partial(by_gptqmodel, sym=False, bits=2, format="gptq_v2"),
    "gptq-3-bit": partial(by_gptqmodel, sym=False, bits=3),
    "gptq-8-bit": partial(by_gptqmodel, bits=8, group_size=-1, act_group_aware=False),
    "gptq-act-order": partial(by_gptqmodel, desc_act=True),
    "awq": by_autoawq,
    "compressed": partial(by_compressed_tensors, num_bits=4, group_size=32),
    "compressed-asymmetric": partial(by_compressed_tensors, num_bits=4, group_size=32, symmetric=False),
    "compressed-8-bit": partial(by_compressed_tensors, num_bits=8, strategy="channel"),
    "nf4-double": partial(by_bitsandbytes, kind="nf4", is_double=True),
    "fp4": partial(by_bitsandbytes, kind="fp4", is_double=False),
}


def as_in_gguf(name: str, values: torch.Tensor, config: dict) -> tuple[str, np.ndarray]:
    """In f16, since the libraries round their products to that."""
    if name.endswith(("q_proj", "k_proj")):
        head = config["hidden_size"] // config["num_attention_heads"]
        values = values.reshape(-1, 2, head // 2, values.shape[1]).transpose(1, 2).reshape(values.shape)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return f"{names.get_name(name)}.weight", values.detach().to(torch.float16).numpy() + np.float16(0)


def quantised(quantiser: Quantiser, config: dict, folder: Path) -> tuple[Path, Weights]:
    folder.mkdir()
    build(config, folder)
    words = TOKENIZER["model"]["vocab"]
    transformers.GPT2Tokenizer(vocab=words, merges=[("a", "b")], eos_token="<end>").save_pretrained(folder)
    unpacked = quantiser(folder, folder / "packed")
    (folder / "packed/tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder / "packed", unpacked


def compare_whole(name: str, minnow: Path, folder: Path) -> None:
    source, unpacked = quantised(QUANTISERS[name], WIDER, folder)
    subprocess.run([minnow, "convert", source, "-o", folder / "file.gguf", "--type", "f16"], check=True)
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(folder / "file.gguf").tensors}
    expected = dict(as_in_gguf(*item, WIDER) for item in unpacked.items())
    differing = sum(int((found[tensor] != values).sum()) for tensor, values in expected.items())
    print(f"{name}: {differing} weights differ in {len(expected)} matrices", file=sys.stderr)


def record(name: str, folder: Path) -> dict:
    source, unpacked = quantised(QUANTISERS[name], TINY, folder)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    kept = {key: values for key, values in tensors.items() if key.startswith(tuple(KEPT))}
    settings = json.loads((source / "config.json").read_text())["quantization_config"]
    expected = dict(as_in_gguf(module, unpacked[module], TINY) for module in KEPT)
    return {
        "settings": {key: value for key, value in settings.items() if not isinstance(value, dict)},
        "safetensors": base64.b64encode(safetensors.torch.save(kept)).decode(),
        "sha256": {key: hashlib.sha256(values.tobytes()).hexdigest() for key, values in expected.items()},
    }


def main(minnow: Path) -> None:
    imports = {}
    for name in QUANTISERS:
        with tempfile.TemporaryDirectory() as folder:
            compare_whole(name, minnow, Path(folder) / "wider")
            imports[name] = record(name, Path(folder) / "tiny")
    source = ", ".join(f"{library} {importlib.metadata.version(library)}" for library in LIBRARIES)
    results = {"source": source, "imports": imports}
    Path(__file__).with_name("imports.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
