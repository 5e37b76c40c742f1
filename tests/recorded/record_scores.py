"""Record the log-probabilities that transformers gives to continuations of prompts.

Usage: record_scores.py [MODEL OUTPUT]

It needs the packages torch and transformers, and downloads the model. The default is SmolLM2-135M-Instruct,
which the tests use.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def user(content: str) -> dict:
    return {"role": "user", "content": content}


def prefix(content: str) -> dict:
    return {"role": "assistant", "content": content, "prefix": True}


SENTIMENT = "Is this review positive, negative or neutral? Answer with one word.\n\n"
TEAMS = [
    "Billing department",
    "Technical support",
    "Technical sales",
    "Shipping and returns",
    "Legal",
    "Other",
]
ROUTING = {"role": "system", "content": f"Name the team for each ticket: {', '.join(TEAMS)}."}
CASES = [
    ([user(SENTIMENT + "The soup was cold.")], ["Positive", "Negative", "Neutral"]),
    ([user(SENTIMENT + "It works, I suppose.")], ["positive", "negative", "neutral"]),
    ([user("Is a minnow a fish? Answer yes or no.")], ["Yes", "No"]),
    ([ROUTING, user("I was charged twice.")], TEAMS),
    ([ROUTING, user("The app crashes when I log in.")], TEAMS),
    (
        [user("Which language is this? Il pleut."), prefix("The language is")],
        [" French", " Italian", " Catalan"],
    ),
    ({"prompt": "The largest city in the state is "}, ["New York", "New Orleans", "Los Angeles", "Zürich"]),
    ({"prompt": "She opened the door and saw a"}, [" cat.", " dog.", " man in a long grey coat.", "n owl."]),
]


def main(name: str, output: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def render(given: list | dict) -> str:
        if isinstance(given, dict):
            return given["prompt"]
        continues = given[-1].get("prefix", False)
        return tokenizer.apply_chat_template(
            given, tokenize=False, add_generation_prompt=not continues, continue_final_message=continues
        )

    @torch.no_grad()
    def score(prompt: str, text: str) -> dict:
        """Scores the tokens of the whole text, from the first that the prompt alone does not have."""
        alone, whole = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt, prompt + text))
        start = next((at for at, token in enumerate(alone) if token != whole[at]), len(alone))
        logprobs = model(torch.tensor([whole])).logits[0].log_softmax(-1)
        logprob = sum(float(logprobs[at - 1, whole[at]]) for at in range(start, len(whole)))
        return {"text": text, "tokens": whole[start:], "logprob": round(logprob, 4)}

    cases = [
        {"input": given, "prompt": render(given), "scores": [score(render(given), text) for text in texts]}
        for given, texts in CASES
    ]
    lines = ",\n".join(f"  {json.dumps(case, ensure_ascii=False)}" for case in cases)
    output.write_text(f'{{"source": "transformers {version("transformers")}", "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    defaults = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).with_name("scores.json")
    model_name, path = sys.argv[1:] or defaults
    main(model_name, Path(path))
