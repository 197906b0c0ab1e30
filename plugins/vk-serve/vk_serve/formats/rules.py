"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression for use in further rules."""

import re
from collections.abc import Iterable

from vk_llm.grammar import Grammar, Grammars, json_rule

from vk_serve import limits
from vk_serve.bodies import Schema
from vkcore import VkcoreError

_ANYTHING = "(?s:.*)"


class Rules:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars, self.literal = grammars, grammars.literal
        self._rules: dict[tuple[str, str], str] = {}  # the name of each rule, by its options and body
        self._size = 0

    def compile(self, start: str) -> Grammar:
        lines = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        return self._grammars.lark("\n".join([f"start: {start}", *lines]))

    def json(self, schema: Schema) -> str:
        return self._named(json_rule(schema))

    def either(self, options: Iterable[str]) -> str:
        return self._named(" | ".join(options))

    def space(self) -> str:
        """Line ends, and not so many that a model could write them for ever."""
        return self._named(r"/\n{1,2}/", prefix="SPACE") + "?"

    def text(self, *, without: str = "", opening: str = "") -> str:
        """Any text, even none. It must not hold `without`, and must begin as the regular expression `opening` says."""
        excluded = f" & ~/{_ANYTHING}{_escaped(without)}{_ANYTHING}/" if without else ""
        return self._named(f"/{opening or '(?s:.)'}{_ANYTHING}/{excluded}", prefix="TEXT") + "?"

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker's first occurrence."""
        literal = self.literal(marker)
        if literal.startswith("<["):  # a special token, which no regular expression matches
            return f"{self.text(without=marker)} {literal}"
        return self._named(f"/{_ANYTHING}{_escaped(marker)}/", "[lazy]")

    def _named(self, body: str, options: str = "", prefix: str = "rule") -> str:
        if (options, body) not in self._rules:
            self._rules[options, body] = f"{prefix}_{len(self._rules)}"
            self._size += len(body)
        if self._size > limits.GRAMMAR_BYTES:
            raise VkcoreError(f"The schemas to enforce have over {limits.GRAMMAR_BYTES} bytes in all. Shorten them.")
        return self._rules[options, body]


def _escaped(text: str) -> str:
    return re.sub(r"[^\w<>]", lambda found: f"\\x{ord(found[0]):02x}", text)
