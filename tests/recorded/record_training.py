"""Record steps of LoRA training by PyTorch and peft, on some of the tiny models.

Usage: record_training.py

It needs what record_architectures.py does, and the package peft. The adapter starts from the
values that adapters.json lists, so that neither half is zero.
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from record_adapters import ADAPTERS, SPREAD
from record_architectures import COMMON, CONFIGS, build, sequences, weights

MODELS = ["llama-3.2", "phi4-mini"]
SETTINGS = {"rate": 0.01, "weightDecay": 0.1, "clip": 0.5, "steps": 3}
# Of each sequence, the first token that has a loss.
FIRST_SCORED = 3
SAMPLED = 8


def sample(values: torch.Tensor) -> str:
    """From the first row and the last, which GGUF's reordering leaves in place."""
    row = torch.cat([values[0], values[-1]]).detach()
    return " ".join(f"{row[at * len(row) // SAMPLED]:.5g}" for at in range(SAMPLED))


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *rest: object,
    **options: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """With keys and values in f16, as in Minnow's cache. Adam would turn that rounding into whole steps."""
    key, value = (it + (it.half().float() - it).detach() for it in (key, value))
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, *rest, **options)


def mean_loss(model: torch.nn.Module) -> torch.Tensor:
    losses = []
    for tokens in map(torch.tensor, sequences()):
        logits = model(tokens[None]).logits[0, FIRST_SCORED - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[FIRST_SCORED:], reduction="none"))
    return torch.cat(losses).mean()


def record(name: str, folder: Path) -> dict:
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **ADAPTERS[name])
    base = build(COMMON | CONFIGS[name], folder)[0]
    base.set_attn_implementation("rounded")
    model = peft.get_peft_model(base, config)
    halves = {key.replace(".default", ""): it for key, it in model.named_parameters() if it.requires_grad}
    for key, half in halves.items():
        half.data = torch.from_numpy(weights(key, tuple(half.shape), 0.0, SPREAD))
    optimiser = torch.optim.AdamW(halves.values(), SETTINGS["rate"], weight_decay=SETTINGS["weightDecay"])
    result: dict = {"losses": []}
    for step in range(SETTINGS["steps"]):
        optimiser.zero_grad()
        loss = mean_loss(model)
        loss.backward()
        result["losses"].append(round(loss.item(), 5))
        gradients = {key: [round(it.grad.norm().item(), 6), sample(it.grad)] for key, it in halves.items()}
        length = torch.nn.utils.clip_grad_norm_(halves.values(), SETTINGS["clip"]).item()
        optimiser.step()
        if step == 0:
            result["gradientLength"] = round(length, 5)
            result["halves"] = {
                key: {"length": gradients[key][0], "gradient": gradients[key][1], "after": sample(half)}
                for key, half in halves.items()
            }
    return result


def main() -> None:
    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", transformers.AttentionMaskInterface()["sdpa"])
    models = {}
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            models[name] = record(name, Path(folder))
    source = f"torch {torch.__version__.split('+')[0]}, peft {peft.__version__}"
    results = {"source": source, **SETTINGS, "firstScored": FIRST_SCORED, "models": models}
    Path(__file__).with_name("training.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
