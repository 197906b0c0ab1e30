"""The format of gpt-oss. A reply is a row of messages, each `HEADER<|message|>TEXT<|end|>`.

A header names a channel: `analysis` for reasoning, `commentary` or `final`. A call has `to=functions.NAME` in it too.
"""

import re

from vk_serve.conversation import one_call_a_turn
from vk_serve.formats.base import Format, Turn, arguments_schema
from vk_serve.formats.reader import Reader, Steps, call_of
from vk_serve.formats.rules import Rules
from vk_serve.plans import Json

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_NEXT = "<|start|>assistant"
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Harmony(Format):
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_ENDS)

    def adapted(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The template needs descriptions, and takes either reasoning or content before a call."""
        messages = [
            each | {"thinking": each["reasoning_content"]}
            if "reasoning_content" in each and not each["content"]
            else each
            for each in one_call_a_turn(messages)
        ]
        return messages, [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]

    def read(self, turn: Turn, reader: Reader) -> Steps[None]:
        used = set()
        while True:
            header, found = yield from reader.take("<|message|>")
            if not found:  # a header that was cut off shows nothing
                reader.say("" if "<|" in header or _RECIPIENT.search(header) else header)
                return
            recipient = found_name[1] if (found_name := _RECIPIENT.search(header)) else ""
            if recipient.startswith("functions.") and turn.functions:
                arguments, _ = yield from reader.take(*_ENDS)
                if call := call_of(recipient.removeprefix("functions."), arguments):
                    reader.call(call)
                else:
                    reader.say(arguments)
                continue
            # A message to a built-in tool, such as the browser, is part of the reasoning.
            into = reader.reason if "<|channel|>analysis" in header or recipient else reader.say
            into("\n" * (into in used))
            used.add(into)
            yield from reader.copy(into, *_ENDS)

    def reply_rule(self, turn: Turn, rules: Rules) -> str:
        literal, final = rules.literal, rules.literal("<|channel|>final")
        kind = f"({literal(' <|constrain|>json')} | {literal(' json')})? {literal('<|message|>')}"
        endings = [
            f"({literal(f'<|channel|>commentary to=functions.{name}')} "
            f"| {literal(f' to=functions.{name}<|channel|>commentary')}) {kind} {rules.json(arguments_schema(each))}"
            for name, each in turn.functions.items()
        ]
        if turn.schema is not None and not turn.must_call:
            endings.append(f"{final} {kind} {rules.json(turn.schema)}")
        elif not turn.must_call:
            endings.append(f"{final} {literal('<|message|>')} {rules.text(without='<|end|>')}")
        reasoning = f"{literal('<|channel|>analysis<|message|>')} {rules.text_until('<|end|>')} {literal(_NEXT)}"
        return f"({reasoning})? {rules.either(endings)}"
