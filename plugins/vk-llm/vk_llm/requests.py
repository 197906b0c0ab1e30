"""What `LLM.submit` takes, and what it reports."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from vk_llm.sampling import GREEDY, Sampling

if TYPE_CHECKING:
    from vk_llm.grammar import Grammar
    from vk_llm.slot_sampling import Logprobs

__all__ = ["Output", "Request", "Stats"]
Finish = Literal["stop", "length", "context", "error"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # None goes on until the model stops or the context is full
    sampling: Sampling = GREEDY
    stop: Sequence[str] = ()  # the reply ends ahead of the first of these texts
    ignore_eos: bool = False
    logprobs: int | None = None  # asks for each token's logprob, and for those of this many of the likeliest
    grammar: Grammar | None = None  # it holds the state of one reply, so it serves one request
    continues: bool = False  # the reply goes on from the prompt's text, so a space between the two is kept
    keeps_special: Collection[int] = ()  # the special tokens that show in the reply's text


class Output(NamedTuple):
    """One more token of a reply. The last output has a `finish`, and may have no token."""

    text: str
    token: int | None = None
    logprobs: Logprobs | None = None
    finish: Finish | None = None
    error: str = ""
    cached: int = 0  # how many tokens of the prompt did not have to be computed


@dataclass
class Stats:
    running: int = 0
    waiting: int = 0
    pages: int = 0
    free_pages: int = 0  # Pages that are kept only in case a prompt shares them count as free.
    # The rest are totals since the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
