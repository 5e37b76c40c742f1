"""Record what peft and llama.cpp compute with a LoRA adapter on some of the tiny models.

Usage: record_adapters.py MINNOW LLAMA_BIN

It needs what record_architectures.py does, and the package peft.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import safetensors.numpy
from record_architectures import COMMON, CONFIGS, build, by_llama_cpp, by_transformers, sample, weights

# GGUF reorders the rows of the first, joins the matrices of the second, and reorders the heads of the third.
ADAPTERS = {
    "llama-3.2": {"r": 4, "lora_alpha": 8},
    "phi4-mini": {"r": 3, "lora_alpha": 2, "use_rslora": True},
    "qwen35": {"r": 2, "lora_alpha": 3},
}
KEPT_SETTINGS = ["peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "modules_to_save"]
SPREAD = 0.15


def record(name: str, minnow: Path, tools: Path, folder: Path) -> dict:
    def load_base() -> object:
        return build(COMMON | CONFIGS[name], folder)[0]

    adapter, listed = folder / "adapter", {}
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **ADAPTERS[name])
    peft.get_peft_model(load_base(), config).save_pretrained(adapter)
    tensors = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    for tensor, values in tensors.items():
        tensors[tensor] = weights(tensor, values.shape, 0.0, SPREAD)
        layer = re.search(r"\.(\d+)\.", tensor)
        key = f"{tensor.replace(layer[0], '.#.', 1)} {'x'.join(map(str, values.shape))} 0 {SPREAD}"
        listed[key] = listed.get(key, "") + layer[1]
    safetensors.numpy.save_file(tensors, adapter / "adapter_model.safetensors", {"format": "pt"})
    expected = by_transformers(peft.PeftModel.from_pretrained(load_base(), adapter).eval())

    for source, more in [(folder, []), (adapter, ["--base", folder])]:
        command = [minnow, "convert", source, "-o", source / "file.gguf", "--type", "f32", *more]
        subprocess.run(command, check=True, capture_output=True)
    other = by_llama_cpp(tools, folder / "file.gguf", False, "--lora", str(adapter / "file.gguf"))
    print(f"{name}: they differ by {np.abs(expected - other).max():.4f}", file=sys.stderr)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings = {key: settings[key] for key in KEPT_SETTINGS}
    return {"settings": settings, "tensors": listed, "peft": sample(expected), "llama.cpp": sample(other)}


def main(minnow: Path, tools: Path) -> None:
    adapters = {}
    for name in ADAPTERS:
        with tempfile.TemporaryDirectory() as folder:
            adapters[name] = record(name, minnow, tools, Path(folder))
    results = {"source": f"peft {peft.__version__}, llama-server b9222", "adapters": adapters}
    Path(__file__).with_name("adapters.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
