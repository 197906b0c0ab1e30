"""What a format is given, and what it provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from vk_serve.bodies import Function, Schema
from vk_serve.formats.reader import Reader, Steps
from vk_serve.formats.rules import Rules
from vk_serve.plans import Json


@dataclass(frozen=True)
class Turn:
    """What a request allows the assistant to write."""

    opening: str = ""  # the end of the prompt
    functions: Mapping[str, Function] = field(default_factory=dict)
    must_call: bool = False
    may_call_several: bool = True
    schema: Schema | None = None  # of an answer that is not a call


class Format(ABC):
    has_tools: ClassVar[bool] = True
    markers: tuple[str, ...]  # the reader must see these, even where they are special tokens

    def adapted(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and tools as this family's templates want them."""
        return messages, tools

    def reader(self, turn: Turn) -> Reader:
        return Reader(lambda reader: self.read(turn, reader), turn.may_call_several)

    @abstractmethod
    def read(self, turn: Turn, reader: Reader) -> Steps[None]:
        """Takes a whole reply from the reader, and hands its parts back to it."""

    @abstractmethod
    def reply_rule(self, turn: Turn, rules: Rules) -> str:
        """The expression for the replies that the turn allows."""


def arguments_schema(function: Function) -> Schema:
    if function.parameters is None and function.strict:
        return {"type": "object", "additionalProperties": False}
    return (function.parameters or {}) | {"type": "object"}
