"""Holds a reply to a JSON schema or another grammar, with llguidance."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vk_llm.errors import failing_as
from vk_llm.text import Codec
from vkcore import VkcoreError

if TYPE_CHECKING:
    import llguidance

MAX_SCHEMA_BYTES = 2**16
# With free white space, a model that is kept from what it wants to write may write spaces for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_DEPTH = 1000  # llguidance recurses, and at about twice this it overflows a stack of 8 MiB
_LONGEST_CAUSE = 300


class Grammar:
    """Where one sequence stands in a grammar."""

    def __init__(self, matcher: "llguidance.LLMatcher", stop_ids: Sequence[int], vocabulary: int) -> None:
        self._matcher, self._stop_ids, self._vocabulary = matcher, stop_ids, vocabulary

    def copy(self) -> "Grammar":
        """The same state for another sequence, without compiling again."""
        return Grammar(self._matcher.deep_copy(), self._stop_ids, self._vocabulary)

    def fill(self, mask: np.ndarray) -> None:
        """Sets bit `t % 32` of the int32 `mask[t // 32]` if token `t` may come next, and clears it if not."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, -(-self._vocabulary // 32)).copy()
        self._check()
        words[-1] &= 0xFFFFFFFF >> (-self._vocabulary % 32)
        is_complete = self._matcher.is_accepting()
        for token in self._stop_ids:  # even one that is also ordinary text
            words[token // 32] = int(words[token // 32]) & ~(1 << token % 32) | is_complete << token % 32
        if not words.any():
            raise VkcoreError("No token of the model can continue the reply within its schema. Loosen the schema.")
        mask[:] = words.view(np.int32)

    def accept(self, token: int) -> None:
        """Moves past a token that `fill` allowed."""
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
            self._check()
        elif not self._matcher.is_accepting():
            raise VkcoreError("The reply ended before its schema was satisfied. Sample only tokens that are allowed.")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise VkcoreError(f"The reply cannot be held to its schema: {_cause(self._matcher.get_error())}.")


class Grammars:
    """Compiles grammars for a model that has `vocabulary` logits. Any thread may use it."""

    def __init__(self, codec: Codec, vocabulary: int) -> None:
        self._codec, self._vocabulary = codec, vocabulary
        self._stop_ids = [token for token in codec.stop_ids if token < vocabulary]
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def json(self, schema: Mapping[str, Any] | None) -> Grammar:
        """JSON that fits the schema, or any object if that is None. A `$ref` may point only into the schema."""
        return self.lark(f"start: {json_rule(schema)}")

    def lark(self, rules: str) -> Grammar:
        """A grammar in llguidance's dialect of Lark. `json_rule` and `literal` write parts of one."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.prepare(), LLMatcher.grammar_from_lark(rules), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some limits are met only here
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1]):
            raise VkcoreError(f"The schema cannot be enforced: {_cause(problem)}. Correct or simplify it.")
        return Grammar(matcher, self._stop_ids, self._vocabulary)

    def literal(self, text: str) -> str:
        """The Lark expression for exactly this text, in which a marker such as `</think>` is its own token."""
        tokenizer = self.prepare()
        markers = {
            added: f"<[{token}]>"
            for token, added in self._codec.added_tokens.items()
            if added in text and tokenizer.is_special_token(token)
        }
        parts = re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text)
        return " ".join(markers.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)

    def prepare(self) -> "llguidance.LLTokenizer":
        """Indexes the vocabulary, once. That takes about a second for a large one."""
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                if not self._stop_ids:
                    raise VkcoreError("The model has no token that ends a reply, so it cannot follow a schema.")
                size = max(self._vocabulary, self._codec.token_count)
                with failing_as("Schemas do not work with this model's tokenizer", "Leave the schema out."):
                    self._tokenizer = LLTokenizer(self._codec.tokenizer_json, size, self._stop_ids)
            return self._tokenizer


def json_rule(schema: Mapping[str, Any] | None) -> str:
    """The Lark expression for JSON that fits the schema, or for any object if that is None."""
    if not isinstance(schema, Mapping | None):
        raise VkcoreError(f"A JSON schema must be an object, not {type(schema).__name__}.")
    with failing_as("The schema is not JSON", "Correct it."):
        # The schema's own x-guidance is replaced, since it could ask for keywords to be ignored.
        whole = {**({"type": "object"} if schema is None else schema), "x-guidance": _JSON_OPTIONS}
        text = json.dumps(whole, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_SCHEMA_BYTES:
        raise VkcoreError(f"The schema has {len(text)} bytes, and at most {MAX_SCHEMA_BYTES} are allowed. Shorten it.")
    if _depth(whole) > _MAX_DEPTH:
        raise VkcoreError("The schema is nested too deeply, or has too many different $refs. Simplify it.")
    return f"%json {text}"


def _depth(schema: Mapping[str, Any]) -> int:
    """A bound on the schema's nesting with its references followed, each at most once."""
    references: dict[str, int] = {}  # the deepest place of each
    level: list[Any] = [schema]
    depth = 0
    while level:
        depth += 1
        objects = [item for item in level if isinstance(item, Mapping)]
        references |= {item["$ref"]: depth for item in objects if isinstance(item.get("$ref"), str)}
        groups = [item.values() for item in objects] + [item for item in level if isinstance(item, list | tuple)]
        level = [item for group in groups for item in group]
    return depth + sum(references.values())


def _cause(message: str) -> str:
    """llguidance's messages start with a place in the grammar, go on to quote it, and advise its own options."""
    line = re.sub(r"^at \d+\(\d+\): |Enable '.*", "", message.strip().partition("\n")[0])
    return line[:_LONGEST_CAUSE].rstrip(".: ")
