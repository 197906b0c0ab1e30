"""`/v1/completions`: continues a text, or a list of token ids."""

from collections.abc import Sequence
from typing import Any

from vk_llm import LLM
from vk_llm.requests import Output
from vk_llm.text import Codec

from vk_serve import limits
from vk_serve.bodies import CompletionBody
from vk_serve.errors import ApiError
from vk_serve.plans import Json, Plan, finish_reason, requests_of, scored


def is_quick(body: CompletionBody) -> bool:
    """Whether planning needs neither the tokenizer nor a grammar."""
    return _is_ids(body.prompt) and body.response_format.wanted is None


def plan(body: CompletionBody, llm: LLM) -> Plan:
    prompts: list[Any] = [body.prompt] if isinstance(body.prompt, str) or _is_ids(body.prompt) else body.prompt
    if len(prompts) * body.n > limits.CHOICES:
        raise ApiError(f"A request may have {limits.CHOICES} choices: n times the prompts. Split it.", param="prompt")
    schema, logprobs = body.response_format.wanted, None if body.logprobs is False else body.logprobs
    grammar = None if schema is None else llm.grammars.json(schema)
    requests, choices = [], list[_Choice]()
    for prompt in prompts:
        is_text = isinstance(prompt, str)
        ids = llm.codec.encode(prompt, context=llm.context) if is_text else prompt
        if not ids:
            raise ApiError("The prompt is empty. Give some text.", param="prompt")
        if min(ids) < 0 or max(ids) >= llm.vocabulary:
            raise ApiError(f"The prompt's token ids must be from 0 to {llm.vocabulary - 1}.", param="prompt")
        requests += requests_of(body, ids, llm.vocabulary, grammar, body.max_tokens, logprobs=logprobs, continues=True)
        for _ in range(body.n):
            choices.append(_Choice(len(choices), llm.codec, logprobs is not None, len(prompt) if is_text else 0))
    return Plan(requests, choices, "cmpl", "text_completion", "text_completion")


def _is_ids(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))


class _Choice:
    def __init__(self, index: int, codec: Codec, has_logprobs: bool, offset: int) -> None:
        self._index, self._codec, self._has_logprobs = index, codec, has_logprobs
        self._offset = offset  # of the next token, in characters from the start of the prompt

    def chunk(self, outputs: Sequence[Output]) -> Json:
        return {
            "index": self._index,
            "text": "".join([output.text for output in outputs]),
            "logprobs": self._logprobs(outputs) if self._has_logprobs else None,
            "finish_reason": finish_reason(outputs[-1]),
        }

    whole = chunk

    def _logprobs(self, outputs: Sequence[Output]) -> Json:
        rows, offsets = scored(outputs, self._codec), []
        for (spelled, _), *_ in rows:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spelled)  # counts the first bytes of characters
        return {
            "tokens": [_name(row[0][0]) for row in rows],
            "token_logprobs": [row[0][1] for row in rows],
            "top_logprobs": [{_name(spelled): logprob for spelled, logprob in [*row[1:], row[0]]} for row in rows],
            "text_offset": offsets,
        }


def _name(spelled: bytes) -> str:
    """A token that holds part of a character is named by its bytes, so that no two have one name."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
