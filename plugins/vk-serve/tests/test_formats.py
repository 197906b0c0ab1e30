"""A reply is taken apart in the same way wherever its text is cut."""

import json

import pytest
from vk_serve.bodies import Function
from vk_serve.formats import format_of
from vk_serve.formats.base import Turn

TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"$ref": "#/$defs/o"}}
SCHEMA = {"properties": TYPES, "$defs": {"o": {"anyOf": [{"type": "array"}, {"type": "null"}]}}}
FUNCTIONS = {"f": Function(name="f", parameters=SCHEMA)}


def hermes(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"


def xml(**arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
AWKWARD = {"s": 'a "</tool_call>" \\'}
CASES = [  # the template, the reply, and its reasoning, content and calls
    ("qwen3", "<think>\nA < b.\n</think>\n\nSo <b>, <tool.\n", "A < b.", "So <b>, <tool.\n", []),
    ("qwen3", "<think>\nCut </thi", "Cut </thi", "", []),
    ("qwen3", " Say <think> now", "", " Say <think> now", []),
    ("qwen3", f"<think>{hermes({})}</think>No.", hermes({}), "No.", []),
    ("qwen3", f"Wait.\n{hermes({'n': 1})}\n{hermes(AWKWARD)}\n", "", "Wait.", [{"n": 1}, AWKWARD]),
    ("qwen3", hermes('{"n": 1}'), "", "", [{"n": 1}]),
    ("qwen3", "<tool_call>\n{oops}\n</tool_call>", "", "<tool_call>\n{oops}\n</tool_call>", []),
    ("qwen3", hermes({"n": 1})[:30], "", hermes({"n": 1})[:30], []),
    ("qwen2_5", "<think>Plain</think>", "", "<think>Plain</think>", []),
    ("qwen3_coder", xml(s="1", n=1, b=True, o="[1]"), "", "", [{"s": "1", "n": 1, "b": True, "o": [1]}]),
    ("qwen3_coder", f"So\n\n{xml(**AWKWARD)}\n{xml(o=None)}{xml()}", "", "So", [AWKWARD, {"o": None}, {}]),
    ("qwen3_coder", xml(s="  two\n\nlines\n"), "", "", [{"s": "  two\n\nlines\n"}]),
    ("qwen3_5_think", f"Hm.\n</think>\n\n{xml(n=2)}", "Hm.", "", [{"n": 2}]),
    ("deepseek_r1_distill", "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
    ("llama3_1", '{"name": "f", "parameters": {"s": "};"}}', "", "", [{"s": "};"}]),
    ("llama3_2", '{"name": "f", "parameters": {}}; {"name": "f", "arguments": {"n": 1}}', "", "", [{}, {"n": 1}]),
    ("llama3_1", '{"name": "Ada", "parameters": {}}', "", '{"name": "Ada", "parameters": {}}', []),
    ("llama3_1", "Use {braces}.", "", "Use {braces}.", []),
    ("gptoss", f"{THOUGHT}<|channel|>final<|message|>A <| b.", "Hm.", "A <| b.", []),
    ("gptoss", f"{THOUGHT}<|channel|>fin", "Hm.", "", []),
    ("gptoss", f'{THOUGHT} to=functions.f<|channel|>commentary json<|message|>{{"n": 1}}', "Hm.", "", [{"n": 1}]),
    (
        "gptoss",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>",
        *("", "Wait.", [{}]),
    ),
]


@pytest.mark.parametrize(("name", "text", "reasoning", "content", "calls"), CASES)
def test_a_reply_cut_anywhere(templates, name, text, reasoning, content, calls):
    form = format_of(templates(name).read_text())
    opening = "<think>\n" if name in ("qwen3_5_think", "deepseek_r1_distill") else ""
    for pieces in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        reader = form.reader(Turn(opening, FUNCTIONS if form.has_tools else {}))
        parts = [reader.feed(piece, is_last=at == len(pieces)) for at, piece in enumerate(pieces, 1)]
        assert "".join(part.reasoning for part in parts) == reasoning, pieces
        assert "".join(part.content for part in parts) == content, pieces
        found = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
        assert found == [("f", arguments) for arguments in calls], pieces


@pytest.mark.parametrize(
    ("name", "opening"), [("qwen3", ""), ("llama3_1", ""), ("gptoss", "<|channel|>final<|message|>")]
)
def test_plain_text_is_not_held_back(templates, name, opening):
    reader = format_of(templates(name).read_text()).reader(Turn("", FUNCTIONS))
    assert reader.feed(f"{opening}Hello").content == "Hello"
