"""What a request asks of the engine, and how its outputs are written."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from vk_llm.grammar import Grammar
from vk_llm.requests import Output, Request
from vk_llm.sampling import Sampling
from vk_llm.text import Codec

from vk_serve.bodies import Body
from vk_serve.errors import ApiError

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(Protocol):
    """Writes one entry of a reply's `choices`."""

    def chunk(self, outputs: Sequence[Output]) -> Json | None:
        """The entry for the next outputs of a stream, or None if they show nothing yet."""

    def whole(self, outputs: Sequence[Output]) -> Json:
        """The entry for all outputs at once."""


@dataclass
class Plan:
    requests: list[Request]
    choices: Sequence[Choice]  # one for each request
    id_prefix: str
    whole_object: str  # the `object` of a reply
    chunk_object: str  # and of a chunk
    openings: Sequence[Json] = ()  # the entries that a stream begins with


def requests_of(
    body: Body, prompt: Sequence[int], vocabulary: int, grammar: Grammar | None, max_tokens: int, **options: Any
) -> list[Request]:
    """The engine's `n` requests for one prompt. `options` are further fields of each."""
    bias = {int(token): amount for token, amount in body.logit_bias.items()}
    if max(bias, default=0) >= vocabulary:
        raise ApiError(f"logit_bias names token {max(bias)}, and the model has {vocabulary}.", param="logit_bias")
    seed = secrets.randbits(64) if body.seed is None else body.seed
    return [
        Request(
            prompt=prompt,
            max_tokens=None if max_tokens < 0 else max_tokens,
            sampling=Sampling(
                body.temperature if body.top_p else 0.0,  # a top_p of 0 leaves only the likeliest token
                max(body.top_k, 0),
                body.top_p or 1.0,
                (seed + index) % 2**64,
                min_p=body.min_p,
                repetition_penalty=body.repetition_penalty,
                frequency_penalty=body.frequency_penalty,
                presence_penalty=body.presence_penalty,
                logit_bias=bias,
            ),
            stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
            ignore_eos=body.ignore_eos,
            grammar=grammar and grammar.copy(),
            **options,
        )
        for index in range(body.n)
    ]


def finish_reason(output: Output) -> str | None:
    return "length" if output.finish == "context" else output.finish


def scored(outputs: Sequence[Output], codec: Codec) -> list[list[tuple[bytes, float]]]:
    """For each token but an end token: its bytes and logprob, and then those of the likeliest tokens in its place."""
    return [
        [
            (codec.token_bytes(token), max(_LEAST_LOGPROB, float(logprob)))
            for token, logprob in [(output.token, output.logprobs.chosen), *output.logprobs.top]
        ]
        for output in outputs
        if output.logprobs and output.token is not None
        if not (output.finish == "stop" and output.token in codec.stop_ids)
    ]
