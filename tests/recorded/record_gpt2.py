"""Record transformers' greedy continuations for distilgpt2.

Usage: record_gpt2.py

It needs the packages torch and transformers, and downloads the model.
"""

import json
from pathlib import Path

import transformers

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "A small fish swims against the current, and",
    " ".join(f"Pond {number} holds {number * 37 % 101} minnows." for number in range(20))
    + " Café's owner said",
]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    cases = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        reply = model.generate(
            **inputs, do_sample=False, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
        )
        text = tokenizer.decode(reply.sequences[0, inputs["input_ids"].numel() :])
        logprobs = " ".join(f"{logits.log_softmax(-1).max():.3f}" for logits in reply.logits)
        cases.append({"prompt": prompt, "text": text, "logprobs": logprobs})
    results = {"source": f"transformers {transformers.__version__}", "model": MODEL, "cases": cases}
    Path(__file__).with_name("gpt2.json").write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
