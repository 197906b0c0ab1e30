"""Calls as Llama 3.1 to 3.3 write them: the whole reply is `{"name": ..., "parameters": {...}}`."""

import json
import re

from vk_serve.conversation import one_call_a_turn
from vk_serve.formats.base import Turn, arguments_schema
from vk_serve.formats.reader import Call, Reader, Steps, call_of, value_of
from vk_serve.formats.rules import Rules
from vk_serve.formats.tagged import Tagged
from vk_serve.plans import Json

_TAG = "<|python_tag|>"  # may come before a call
_SEPARATOR = re.compile(r"[\s;]*")


class Llama(Tagged):
    has_tools = True

    def adapted(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        return list(one_call_a_turn(messages)), tools

    def read_with_calls(self, turn: Turn, reader: Reader) -> Steps[None]:
        """Only its end tells a call from an answer in JSON, so a reply that opens with a brace is held back."""
        if not (yield from reader.sees("{")):
            yield from reader.copy(reader.say)
            return
        text, _ = yield from reader.take()
        calls = _calls(text.strip(), turn)
        for call in calls:
            reader.call(call)
        reader.say("" if calls else text)

    def calls_rule(self, turn: Turn, rules: Rules) -> str:
        calls = rules.either(
            " ".join([rules.literal(f'{{"name": "{name}", "parameters": '), rules.json(arguments_schema(each)), '"}"'])
            for name, each in turn.functions.items()
        )
        if (tag := rules.literal(_TAG)).startswith("<["):  # a special token, which the reader does not see
            calls = f"{tag}? {calls}"
        if turn.must_call or turn.schema is not None:
            return calls
        return f"{calls} | " + rules.text(opening=r"[^{\s]")


def _calls(text: str, turn: Turn) -> list[Call]:
    """The calls that the text consists of, or none if any of it is something else."""
    calls, at = [], 0
    while at < len(text):
        try:
            end = json.JSONDecoder().raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            return []
        fields = value if isinstance(value := value_of(text[at:end]), dict) else {}
        call = call_of(fields.get("name"), fields.get("parameters", fields.get("arguments")))
        if call is None or call.name not in turn.functions:
            return []
        calls.append(call)
        at = len(text) - len(_SEPARATOR.sub("", text[end:], count=1))
    return calls
