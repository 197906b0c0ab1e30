"""Formats that put reasoning in `<think>` tags, and calls in `<tool_call>` tags."""

from abc import abstractmethod

from vk_serve.bodies import Function
from vk_serve.formats.base import Format, Turn, arguments_schema
from vk_serve.formats.reader import Call, Reader, Steps, call_of, value_of
from vk_serve.formats.rules import Rules

_THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"


class Tagged(Format):
    """Reasoning, if the model has any, and then plain text. Subclasses add tool calls."""

    has_tools = False
    call_markers: tuple[str, ...] = ()

    def __init__(self, can_reason: bool) -> None:
        self._can_reason = can_reason
        self.markers = (_THINK, _END_THINK) * can_reason + self.call_markers

    def read(self, turn: Turn, reader: Reader) -> Steps[None]:
        if self._is_reasoning(turn) or (self._may_reason(turn) and (yield from reader.skip(_THINK))):
            yield from reader.skip_space()
            yield from reader.copy(reader.reason, _END_THINK, trims=True)
            yield from reader.skip_space()
        yield from (self.read_with_calls(turn, reader) if turn.functions else reader.copy(reader.say))

    def reply_rule(self, turn: Turn, rules: Rules) -> str:
        answers = [] if turn.must_call or turn.schema is None else [rules.json(turn.schema)]
        answer = rules.either(answers + ([self.calls_rule(turn, rules)] if turn.functions else []))
        if not (self._is_reasoning(turn) or self._may_reason(turn)):
            return answer
        reasoning = f"{rules.text_until(_END_THINK)} {rules.space()}"
        return f"{reasoning if self._is_reasoning(turn) else f'({rules.literal(_THINK)} {reasoning})?'} {answer}"

    def read_with_calls(self, turn: Turn, reader: Reader) -> Steps[None]:
        """Reads what follows the reasoning, when there are functions to call."""
        raise NotImplementedError

    def calls_rule(self, turn: Turn, rules: Rules) -> str:
        """Calls, or free text as well if the turn asks for neither a call nor a schema."""
        raise NotImplementedError

    def _is_reasoning(self, turn: Turn) -> bool:
        """Some templates open the reasoning themselves."""
        return self._can_reason and turn.opening.rstrip().endswith(_THINK)

    def _may_reason(self, turn: Turn) -> bool:
        """Templates turn reasoning off by closing it at once."""
        return self._can_reason and not turn.opening.rstrip().endswith(_END_THINK)


class TaggedCalls(Tagged):
    """Each call stands in its own pair of tags. One that is malformed or cut off is passed on as text."""

    has_tools = True
    call_markers = (_CALL, _END_CALL)

    @abstractmethod
    def parse(self, body: str, turn: Turn) -> Call | None:
        """The call that stands between two tags."""

    @abstractmethod
    def is_inside_value(self, body: str) -> bool:
        """Whether a closing tag after this text would be part of an argument."""

    @abstractmethod
    def body_rule(self, function: Function, rules: Rules) -> str:
        """The expression for what stands between the tags."""

    def read_with_calls(self, turn: Turn, reader: Reader) -> Steps[None]:
        while (yield from reader.copy(reader.say, _CALL, trims=True)):
            body, end = yield from reader.take(_END_CALL)
            while end and self.is_inside_value(body):
                more, end = yield from reader.take(_END_CALL)
                body += _END_CALL + more
            if call := self.parse(body, turn):
                reader.call(call)
                yield from reader.skip_space()
            else:
                reader.say(_CALL + body + end)

    def calls_rule(self, turn: Turn, rules: Rules) -> str:
        bodies = rules.either(self.body_rule(function, rules) for function in turn.functions.values())
        calls = f"{bodies} {rules.literal(_END_CALL)}"
        if turn.may_call_several:
            calls += f" ({rules.space()} {rules.literal(_CALL)} {calls})*"
        if turn.must_call or turn.schema is not None:
            return f"{rules.literal(_CALL)} {calls}"
        return f"{rules.text(without=_CALL)} | {rules.text_until(_CALL)} {calls}"


class Hermes(TaggedCalls):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Qwen 2.5 and 3 write it."""

    def parse(self, body: str, turn: Turn) -> Call | None:
        fields = value_of(body)
        return call_of(fields.get("name"), fields.get("arguments", {})) if isinstance(fields, dict) else None

    def is_inside_value(self, body: str) -> bool:
        return body.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1

    def body_rule(self, function: Function, rules: Rules) -> str:
        opening, closing = rules.literal(f'\n{{"name": "{function.name}", "arguments": '), rules.literal("}\n")
        return f"{opening} {rules.json(arguments_schema(function))} {closing}"
