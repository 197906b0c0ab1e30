"""Takes a reply apart as it arrives, with the same result however its text is cut."""

import json
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

_T = TypeVar("_T")
Steps = Generator[None, None, _T]  # yields whenever it needs more text


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Reader:
    """Runs `read`, a format's parser, which is written as if the whole text were there."""

    def __init__(self, read: Callable[["Reader"], Steps[None]], may_call_several: bool = True) -> None:
        self._text, self._is_last, self._parts = "", False, Parts()
        self._may_call, self._may_call_several = True, may_call_several
        self._steps = read(self)

    def feed(self, text: str, *, is_last: bool = False) -> Parts:
        """What has become certain with this text."""
        self._text, self._is_last, self._parts = self._text + text, is_last, Parts()
        next(self._steps, None)
        return self._parts

    def reason(self, text: str) -> None:
        self._parts.reasoning += text

    def say(self, text: str) -> None:
        self._parts.content += text

    def call(self, call: Call) -> None:
        if self._may_call:
            self._parts.calls.append(call)
        self._may_call = self._may_call_several

    def skip_space(self) -> Steps[None]:
        while not (rest := self._text.lstrip()) and not self._is_last:
            yield
        self._text = rest

    def sees(self, marker: str) -> Steps[bool]:
        """Whether the marker comes next, after any white space."""
        while len(rest := self._text.lstrip()) < len(marker) and marker.startswith(rest) and not self._is_last:
            yield
        return rest.startswith(marker)

    def skip(self, marker: str) -> Steps[bool]:
        """Moves past the marker if it comes next."""
        if found := (yield from self.sees(marker)):
            self._text = self._text.lstrip().removeprefix(marker)
        return found

    def copy(self, into: Callable[[str], None], *markers: str, trims: bool = False) -> Steps[str]:
        """Passes on the text up to the first of the markers, and returns that one, or "" at the reply's end.

        If it `trims`, white space before the marker is dropped.
        """
        while True:
            text = self._text
            if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
                at, marker = min(found)
                into(text[:at].rstrip() if trims else text[:at])
                self._text = text[at + len(marker) :]
                return marker
            certain = text if self._is_last else _before_partial(text, markers)
            certain = certain.rstrip() if trims and not self._is_last else certain
            into(certain)
            self._text = text[len(certain) :]
            if self._is_last:
                return ""
            yield

    def take(self, *markers: str) -> Steps[tuple[str, str]]:
        """The text up to the first of the markers, and that marker."""
        pieces: list[str] = []
        marker = yield from self.copy(pieces.append, *markers)
        return "".join(pieces), marker


def _before_partial(text: str, markers: tuple[str, ...]) -> str:
    """The text without an end that may begin a marker. Each marker has a "<" at its start, and no other."""
    at = text.rfind("<")
    return text[:at] if at >= 0 and any(marker.startswith(text[at:]) for marker in markers) else text


def value_of(text: str, otherwise: Any = None) -> Any:
    """The JSON value that the text spells."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return otherwise


def call_of(name: Any, arguments: Any) -> Call | None:
    """None unless these are a name and an object, which some models write as a string."""
    arguments = value_of(arguments) if isinstance(arguments, str) else arguments
    if isinstance(name, str) and name and isinstance(arguments, dict):
        return Call(name, json.dumps(arguments, ensure_ascii=False))
    return None
