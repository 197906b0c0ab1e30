"""Text to token ids and back, as Transformers does it, but without importing Transformers."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import jinja2.ext
import jinja2.runtime
import jinja2.sandbox
import tokenizers

from vk_llm.errors import ContextFull, failing_as
from vk_llm.markers import Markers, choose_flag
from vk_llm.reply_text import ReplyText
from vk_llm.spelling import Spelling
from vkcore import VkcoreError

_TOKENS_AT_A_CUT = 1024  # cutting a text inside a word adds tokens, but far fewer than this
_RESERVED_OPTIONS = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token"}
_FLAG = "the flag"  # a variable that no template can name
Message = Mapping[str, Any]


@dataclass
class Codec:
    """A model's tokenizer and chat template. The fields are plain JSON values, so that the cache can store them."""

    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, Any]  # such as bos_token, for the template
    stop_ids: list[int]
    tidies_spaces: bool = False  # whether replies lose the spaces ahead of punctuation

    def encode(self, text: str, *, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """The text's token ids. Raises ContextFull if there are more than `context` of them."""
        return _fitting(self._encoding(text, add_special_tokens, context).ids, context)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        context: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids of the conversation, followed by those that open the assistant's turn.

        `options` are further variables for the template. Text in any argument stays text, even if it spells one of
        the template's markers. The exception is a marker at which the template splits an assistant's earlier turn.
        """
        if reserved := sorted((options or {}).keys() & (_RESERVED_OPTIONS | self.special_tokens.keys())):
            raise VkcoreError(f"{reserved[0]} cannot be set as an option of the chat template. Leave it out.")
        with failing_as("The model's chat template failed", "Check the messages, or send a raw prompt instead."):
            markers, flag = self.markers, choose_flag(repr((messages, tools, options, self.chat_template)))
            variables = {
                "documents": None,
                **markers.flagged(options or {}, flag),
                **self.special_tokens,
                "messages": [markers.flagged_message(message, flag) for message in messages],
                "tools": markers.flagged(tools, flag),
                "add_generation_prompt": True,
                _FLAG: flag,
            }
            pieces = self._template.render(variables).split(flag)
        return _fitting(markers.ids(pieces, self._encoding("".join(pieces), False, context)), context)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        return self.spelling[token]

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of `tokens` in pieces of whole characters. `after` holds the tokens that came before."""
        return filter(None, map(ReplyText(self, after=after).add, tokens))

    def _encoding(self, text: str, add_special_tokens: bool, context: int | None) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise VkcoreError("The prompt holds bytes that are not UTF-8. Convert it to UTF-8.") from None
        if context is not None:
            self._refuse_if_far_too_long(text, context)
        # Unlike `encode`, this lets other threads run meanwhile.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def _refuse_if_far_too_long(self, text: str, context: int) -> None:
        """Tokenizes ever longer beginnings of the text, since a huge text would take seconds and gigabytes.

        Counting characters would not do: a token can be long, and a tokenizer may drop characters.
        """
        most = context + _TOKENS_AT_A_CUT
        length = 4 * most
        while length < len(text):
            if len(self._encoding(text[:length], False, None)) > most:
                raise ContextFull(f"The prompt has more than {context} tokens; the context holds {context}.")
            length *= 4

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The tokens that are found in a text before it is cut into words, special or not."""
        return {token: added.content for token, added in self._tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def token_count(self) -> int:
        return max(self._tokenizer.get_vocab().values()) + 1

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self._tokenizer)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self._tokenizer, self.chat_template or "")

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
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return environment.from_string(self.chat_template or "")


def _fitting(ids: list[int], context: int | None) -> list[int]:
    if context is not None and len(ids) > context:
        raise ContextFull(f"The prompt has {len(ids)} tokens; the context holds {context}.")
    return ids


@jinja2.pass_context
def _to_json(variables: jinja2.runtime.Context, item: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text, flag = json.dumps(item, ensure_ascii=ensure_ascii, **options), variables[_FLAG]
    return text.replace(json.dumps(flag)[1:-1], flag) if ensure_ascii else text


def _refuse(message: str) -> None:
    raise ValueError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
