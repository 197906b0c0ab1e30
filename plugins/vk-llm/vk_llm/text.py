"""Text to token ids and back, as Transformers does it, but without importing Transformers."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import jinja2.ext
import jinja2.sandbox
import tokenizers

from vk_llm.errors import ContextFull, failing_as
from vkcore import VkcoreError

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_TOKENS_AT_A_CUT = 1024  # cutting a text inside a word adds tokens, but far fewer than this
Message = Mapping[str, str]


@dataclass
class Codec:
    """A model's tokenizer and chat template. The fields are plain JSON values, so that the cache can store them."""

    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, Any]  # such as bos_token, for the template
    stop_ids: list[int]

    def encode(self, text: str, *, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """The text's token ids. Raises ContextFull if there are more than `context` of them."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise VkcoreError("The prompt holds bytes that are not UTF-8. Convert it to UTF-8.") from None
        if context is not None:
            self._refuse_if_far_too_long(text, context)
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        if context is not None and len(ids) > context:
            raise ContextFull(f"The prompt has {len(ids)} tokens; the context holds {context}.")
        return ids

    def encode_chat(self, messages: Sequence[Message], *, context: int | None = None) -> list[int]:
        """The ids of the conversation, followed by those that open the assistant's turn."""
        with failing_as("The model's chat template failed", "Use `generate --raw`, which skips it."):
            text = self._template.render(
                **self.special_tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        return self.encode(text, add_special_tokens=False, context=context)

    def _refuse_if_far_too_long(self, text: str, context: int) -> None:
        """Tokenizes ever longer beginnings of the text, since a huge text would take seconds and gigabytes.

        Counting characters would not do: a token can be long, and a tokenizer may drop characters.
        """
        most = context + _TOKENS_AT_A_CUT
        length = 4 * most
        while length < len(text):
            if len(self._tokenizer.encode(text[:length], add_special_tokens=False)) > most:
                raise ContextFull(f"The prompt has more than {context} tokens; the context holds {context}.")
            length *= 4

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of `tokens` in pieces of whole characters. `after` holds the tokens that came before."""
        # A token's text depends on its neighbours, so new tokens are decoded together with those of the last piece.
        shown, held, fresh = list(after), [], ""
        for token in tokens:
            held.append(token)
            fresh = self._tokenizer.decode(shown + held)[len(self._tokenizer.decode(shown)) :]
            if fresh and not fresh.endswith(_UNFINISHED):
                yield fresh
                shown, held, fresh = held, [], ""
        if rest := fresh.rstrip(_UNFINISHED):
            yield rest

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _template(self) -> jinja2.Template:
        """Templates come with the model, so they run in a sandbox."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda item, **options: json.dumps(item, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return environment.from_string(self.chat_template or "")


def _refuse(message: str) -> None:
    raise ValueError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
