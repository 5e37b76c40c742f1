"""Record the prompts that transformers' `continue_final_message` gives, for each published chat template.

Usage: record_prefill.py DATA

DATA is the public test data. It needs the packages jinja2 and transformers.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from record_templates import HERE, NOW, TOKENIZER, digest, dump, say

START = "Monday, Tuesday,"
CHATS = [
    [say("user", "Days?"), say("assistant", START)],
    [say("user", "Hi"), say("assistant", "Hello."), say("user", "Days?"), say("assistant", START)],
]


def outcome(source: str, messages: list[dict]) -> str:
    options = {"chat_template": source, "continue_final_message": True, "tokenize": False}
    try:
        return digest(TOKENIZER.apply_chat_template(messages, **options))
    except TypeError:
        # The template loops over the tools, without checking that there are any.
        return digest(TOKENIZER.apply_chat_template(messages, tools=[], **options))


@mock.patch("transformers.utils.chat_template_utils.datetime", mock.Mock(now=lambda: NOW))
def main(data: Path) -> None:
    results = {
        "source": f"transformers {version('transformers')}",
        "chats": CHATS,
        "outcomes": {
            path.name: " ".join(outcome(path.read_text(), chat) for chat in CHATS)
            for path in sorted((data / "templates").iterdir())
        },
    }
    lines = [f"  {json.dumps(key)}: {dump(value)}" for key, value in results.items()]
    (HERE / "prefill.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
