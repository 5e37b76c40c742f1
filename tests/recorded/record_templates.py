"""Record how transformers renders chat templates, for the tests to compare with.

Usage: record_templates.py DATA

DATA is the public test data. It needs the packages jinja2 and transformers.
"""

import hashlib
import itertools
import json
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import jinja2
import tokenizers
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
NOW = datetime.fromtimestamp(1709211909, UTC)
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), bos_token="<s>", eos_token="</s>"
)


def tool(name: str, description: str, properties: dict, **extras: object) -> dict:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters, **extras}
    return {"type": "function", "function": function}


def say(role: str, content: object, **extras: object) -> dict:
    return {"role": role, "content": content, **extras}


def calls(content: str | None, *arguments: dict | str, **extras: object) -> dict:
    made = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": "tide", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return say("assistant", content, tool_calls=made, **extras)


def result(index: int, content: object) -> dict:
    return say("tool", content, name="tide", tool_call_id=f"call0000{index}")


TIDE = tool(
    "tide",
    'The tide\'s height <m> & "time" at Ærø.\nSecond line.',
    {
        "port": {"type": "string", "description": "A name", "enum": ["Brest", "L'Île"]},
        "hours": {"type": "number", "description": "Ahead", "default": 1.5, "minimum": 1e-7},
        "Metric": {"type": "boolean", "description": "Units", "default": True, "nullable": True},
    },
)
NESTED = tool(
    "log",
    "Keeps a catch.",
    {
        "fish": {"type": "array", "description": "Kinds", "items": {"type": "string"}},
        "place": {
            "type": "object",
            "description": "Where",
            "properties": {"depth": {"type": "integer", "description": "Metres", "default": None}},
            "required": ["depth"],
        },
        "note": {"type": ["string", "null"], "description": "Any"},
        "size": {"oneOf": [{"type": "integer", "description": "Count"}, {"type": "string", "default": "S"}]},
    },
    response={"type": "object", "description": "A receipt"},
)
TOOLS = [None, [], [TIDE], [TIDE, NESTED, tool("now", "The time.", {})]]
ARGUMENTS = {"port": 'L\'Île "<b>"\n\u00a0', "hours": 2.0, "Metric": False, "more": [1, None, {"é": 1e21}]}
ASK = say("user", "Tide?")
CHATS = [
    [say("user", "Hi")],
    [say("system", "Be brief. /no_think"), say("user", ' Café <b>"1"</b>\n')],
    [say("user", "A"), say("assistant", "<think>\nB\n</think>\n\nC"), say("user", "D")],
    [say("developer", "E"), say("user", "F"), say("assistant", "G", reasoning_content="H\n")],
    [say("user", ""), say("user", "I"), say("system", "J")],
    [say("system", "K")],
    [say("user", [{"type": "text", "text": "L "}, {"type": "text", "text": "M"}])],
    [say("system", "N"), ASK, calls("", {"port": "Brest"}), result(0, "4.2 m")],
    [ASK, calls(None, ARGUMENTS, thinking="O"), result(0, '{"m": 4}'), say("assistant", "P"), ASK],
    [ASK, calls("Q", ARGUMENTS, {}), result(0, "R"), result(1, "S")],
    [ASK, calls("", '{"port": "Brest"}'), result(0, {"height": 4.25, "rising": True, "at": None})],
]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def render(source: str, messages: list[dict], tools: list | None = None, thinking: bool | None = None) -> str:
    return TOKENIZER.apply_chat_template(
        messages,
        tools=tools,
        chat_template=source,
        add_generation_prompt=True,
        tokenize=False,
        **({} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}),
    )


def outcome(source: str, messages: list[dict], tools: list | None, thinking: bool | None) -> str:
    """The text's digest; `!` and the digest of the template's own complaint; or `-` for another error."""
    try:
        return digest(render(source, messages, tools, thinking))
    except (jinja2.UndefinedError, RecursionError, TypeError):
        return "-"
    except jinja2.TemplateError as error:
        return "!" + digest(str(error))


def snippet(source: str) -> str | None:
    try:
        return render(source, CHATS[0])
    except Exception:  # noqa: BLE001 - a snippet may fail with any of Python's errors
        return None


@mock.patch("transformers.utils.chat_template_utils.datetime", mock.Mock(now=lambda: NOW))
def main(data: Path) -> None:
    cases = list(itertools.product(CHATS, TOOLS, [None, True, False]))
    sources = (HERE / "snippets.jinja").read_text().splitlines()
    results = {
        "source": f"transformers {version('transformers')}, Jinja2 {version('jinja2')}",
        "chats": CHATS,
        "tools": TOOLS,
        "outcomes": {
            path.name: " ".join(outcome(path.read_text(), *case) for case in cases)
            for path in sorted((data / "templates").iterdir())
        },
        "snippets": {source: snippet(source.replace("␤", "\n").replace("␍", "\r")) for source in sources},
    }
    lines = [f"  {json.dumps(key)}: {dump(value)}" for key, value in results.items()]
    (HERE / "templates.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def dump(value: object) -> str:
    """A dict gets a line for each entry, and anything else one line."""
    return json.dumps(value, ensure_ascii=False, indent=4 if isinstance(value, dict) else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
