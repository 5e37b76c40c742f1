"""Time LoRA training in PyTorch, as the peer of `minnow finetune` with its default adapter.

Usage: train_with_peft.py CHECKPOINT TEXT

It needs torch, transformers and peft. The base is f32, which is PyTorch's fastest on most CPUs.
"""

import resource
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

THREADS = 2
RANK = 16
CONTEXT = 512
STEPS = 8


def main(checkpoint: str, text: str) -> None:
    torch.set_num_threads(THREADS)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    optimiser = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad])
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    size = (STEPS + 1) * CONTEXT
    tokens = tokenizer(Path(text).read_text("utf8"), truncation=True, max_length=size).input_ids
    ends = []
    for batch in torch.tensor(tokens).view(-1, 1, CONTEXT):
        optimiser.zero_grad()
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimiser.step()
        ends.append(time.perf_counter())
    # The first step only warms up.
    print(f"{STEPS * CONTEXT / (ends[-1] - ends[0]):.1f} tokens/s")
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB at the peak")


if __name__ == "__main__":
    main(*sys.argv[1:])
