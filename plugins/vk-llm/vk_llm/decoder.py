"""The generation loop over a program from `compile_decoder`. It needs neither torch nor Transformers."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from vk_llm.errors import ContextFull
from vk_llm.inputs import step_inputs
from vk_llm.sampling import GREEDY, Sampling
from vkcore import VkcoreError

if TYPE_CHECKING:
    from vkcore import Model

DEFAULT_CHUNK = 512


class Decoder:
    """`context` and `chunk` are those that the model was compiled with. It runs one generation at a time."""

    def __init__(self, model: Model, *, context: int, chunk: int = DEFAULT_CHUNK) -> None:
        check_sizes(context, chunk)
        self.model, self.context, self.chunk = model, context, chunk

    def generate(
        self, prompt_ids: Sequence[int] | np.ndarray, max_tokens: int, sampling: Sampling = GREEDY, position: int = 0
    ) -> Generator[int, None, None]:
        """Yield `max_tokens` new tokens, or raise ContextFull after the last that fits.

        The prompt goes after the first `position` tokens that the cache holds. Afterwards it also holds the prompt and
        every token yielded but the last.
        """
        prompt = np.asarray(prompt_ids)
        if prompt.ndim != 1 or not prompt.size or prompt.dtype.kind not in "iu":
            raise VkcoreError("The prompt must be a flat sequence of one or more token ids.")
        if max_tokens < 0 or position < 0:
            raise VkcoreError(f"max_tokens and position cannot be negative; got {max_tokens} and {position}.")
        if position + prompt.size > self.context:
            raise ContextFull(f"The prompt takes {position + prompt.size} tokens, but the context is {self.context}.")
        return self._tokens(prompt.astype(np.int64)[None], max_tokens, sampling, position)

    def logits(self) -> np.ndarray:
        """The latest step's logits: once `generate` is exhausted, those that its last token was drawn from."""
        return self.model.read_buffer("logits")

    def _tokens(
        self, prompt: np.ndarray, max_tokens: int, sampling: Sampling, position: int
    ) -> Generator[int, None, None]:
        if max_tokens == 0:
            return
        steps = self._steps(prompt, max_tokens, sampling, position)
        unanswered = (prompt.size - 1) // self.chunk  # chunks whose token nobody wants
        queued = next(steps)
        try:
            while queued is not None:
                # The GPU starts on the next step while the host handles this one's token.
                running, queued = queued, next(steps, None)
                token = int(running.result())
                if unanswered:
                    unanswered -= 1
                else:
                    yield token
        finally:
            if queued is not None:
                with suppress(VkcoreError):  # nobody asked for its token, so its fault must not reach the next call
                    queued.result()
        if position + prompt.size + max_tokens - 1 > self.context:
            raise ContextFull(f"The context of {self.context} tokens is full.")

    def _steps(self, prompt: np.ndarray, max_tokens: int, sampling: Sampling, position: int) -> Iterator[Any]:
        """Submits each step as it is asked for."""
        for start in range(0, prompt.size, self.chunk):
            yield self.model.submit(*step_inputs(prompt[:, start : start + self.chunk], position + start, sampling))
        end = position + prompt.size
        for place in range(end, min(end + max_tokens - 1, self.context)):
            yield self.model.submit(*step_inputs(None, place, sampling))


def check_sizes(context: int, chunk: int) -> None:
    if not all(isinstance(size, int) and size > 0 for size in (context, chunk)):
        raise VkcoreError(f"context and chunk must be positive integers; got {context!r} and {chunk!r}.")
