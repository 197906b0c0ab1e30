"""The generation loop over a program from `compile_decoder`. It needs neither torch nor Transformers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vk_llm.abilities import Abilities
from vk_llm.chunks import Chunk, cut, usual_lengths
from vk_llm.errors import ContextFull
from vk_llm.history import History, Snapshot, history_of
from vk_llm.inputs import step_inputs
from vk_llm.sampling import GREEDY, Sampling
from vkcore import VkcoreError

if TYPE_CHECKING:
    from vkcore import Model

__all__ = ["DEFAULT_CHUNK", "ContextFull", "Decoder", "check_sizes", "step_inputs"]
DEFAULT_CHUNK = 512


class Decoder:
    """Runs one generation at a time. `context` must be at most the one that the model was compiled or loaded with.

    A prompt goes to the model in chunks of at most `chunk` tokens. The chunks have only a few lengths, and all of them
    are prepared here, so that no prompt has to wait for a plan or a pipeline. `prepare=False` leaves that for later.
    """

    def __init__(self, model: Model, *, context: int, chunk: int = DEFAULT_CHUNK, prepare: bool = True) -> None:
        check_sizes(context, chunk)
        self.model, self.context, self.chunk = model, context, chunk
        abilities = Abilities.read(model.metadata)
        self._pads = bool(abilities and abilities.pads)
        self._takes_length = bool(abilities and abilities.steady_length)
        self._history = history_of(model, abilities)
        self._overwritten = abilities.overwritten if abilities else ()
        longest = min(chunk, context)
        # Nobody checked that an older program gives the same logits for other cuts, so it takes chunks as they come.
        self._lengths = usual_lengths(min(longest, abilities.chunk)) if abilities else list(range(1, longest + 1))
        self._usual_lengths = self._lengths if abilities else [1]
        if prepare:
            self.prepare()

    def prepare(self, prompt_length: int | None = None, progress: Callable[[int, int], None] | None = None) -> None:
        """Make the plans and pipelines for decoding, and for prompts of any length or of `prompt_length` alone.

        `progress(done, total)` is told how many pipelines have been created.
        """
        lengths = set(self._usual_lengths)
        if prompt_length is not None:
            lengths = {1, *(chunk.rows for chunk in cut(max(prompt_length, 0), self._lengths, self._pads))}
        blanks = [np.zeros((1, rows), np.int64) for rows in sorted(lengths)]
        self.model.prepare([self._inputs(tokens, 0, GREEDY, tokens.size, tokens.size) for tokens in blanks], progress)

    def generate(
        self, prompt_ids: Sequence[int] | np.ndarray, max_tokens: int, sampling: Sampling = GREEDY, position: int = 0
    ) -> Generator[int, None, None]:
        """Yield `max_tokens` new tokens. If the context fills first, raise ContextFull after the last that fits.

        The prompt goes after the first `position` tokens in the cache. Afterwards the cache also holds the prompt and
        every token that was yielded except the last.

        A model with convolution or recurrent state cannot go back at all, and one with sliding windows in rings only by
        a chunk. If the prompt goes back further, the text is read again from a snapshot or from its start.
        """
        prompt = np.asarray(prompt_ids)
        if prompt.ndim != 1 or not prompt.size or prompt.dtype.kind not in "iu":
            raise VkcoreError("The prompt must be a flat sequence of one or more token ids.")
        if max_tokens < 0 or position < 0:
            raise VkcoreError(f"max_tokens and position cannot be negative; got {max_tokens} and {position}.")
        if sampling.min_p or sampling.has_penalty or sampling.logit_bias:
            raise VkcoreError("A Decoder cannot apply min-p, penalties or a logit bias. Use vk_llm.LLM for those.")
        if position + prompt.size > self.context:
            raise ContextFull(f"The prompt takes {position + prompt.size} tokens, but the context is {self.context}.")
        if self._history is None:
            return self._tokens(prompt.astype(np.int64)[None], max_tokens, sampling, position, History(0))
        self._history.check(position)
        return self._resumed(prompt.tolist(), max_tokens, sampling, position, self._history)

    def resume_at(self, prompt_ids: Sequence[int], position: int) -> int:
        """The position of the first token that `generate` would compute, if it were given this prompt and position."""
        return position if self._history is None else self._history.resume_at(list(prompt_ids), position)

    def logits(self) -> np.ndarray:
        """The logits of the latest step. Once `generate` has ended, they are those its last token was drawn from."""
        return self.model.read_buffer("logits")

    def _resumed(
        self, prompt: list[int], max_tokens: int, sampling: Sampling, position: int, history: History
    ) -> Generator[int, None, None]:
        if max_tokens == 0:
            return
        start, restored = history.begin(prompt, position)
        for name, contents in restored.items():
            self.model.write_buffer(name, contents)
        text = np.array([history.tokens], np.int64)
        if length := history.next_snapshot(start, self._lengths[-1]):
            next(self._tokens(text[:, start:length], 1, GREEDY, start, History(0)))
            buffers = {name: self.model.read_buffer(name) for name in self._overwritten}
            start, history.snapshot = length, Snapshot(length, max(history.furthest, length), buffers)
        count = min((history.steady_length < self.context and history.until_switch()) or max_tokens, max_tokens)
        yield from self._tokens(text[:, start:], count, sampling, start, history)
        yield from self._resumed(history.tokens[-1:], max_tokens - count, sampling, len(history.tokens) - 1, history)

    def _tokens(
        self, prompt: np.ndarray, max_tokens: int, sampling: Sampling, position: int, history: History
    ) -> Generator[int, None, None]:
        """Adds the new tokens to `history`. Its length is 0 except at a yield, since anything else may be cut short."""
        if max_tokens == 0:
            return
        chunks = cut(prompt.size, self._lengths, self._pads)
        steps = self._steps(prompt, chunks, max_tokens, sampling, position)
        unwanted = len(chunks) - 1  # every chunk gives a token, but only that of the last chunk follows the prompt
        queued = next(steps)
        try:
            while queued is not None:
                history.length = 0
                # The GPU starts on the next step while the host handles this one's token.
                running, queued = queued, next(steps, None)
                token = int(running.result())
                if unwanted:
                    unwanted -= 1
                else:
                    history.add(token, is_read=queued is not None)
                    yield token
        finally:
            if queued is not None:
                try:
                    queued.result()
                except VkcoreError:  # Nobody asked for this step's token, so the next call must not report its error.
                    history.length = 0
        if position + prompt.size + max_tokens - 1 > self.context:
            raise ContextFull(f"The context of {self.context} tokens is full.")

    def _steps(
        self, prompt: np.ndarray, chunks: list[Chunk], max_tokens: int, sampling: Sampling, position: int
    ) -> Iterator[Any]:
        """Submits one call of the model each time that it is advanced."""
        end = position + prompt.size
        for start, count, rows in chunks:
            tokens = prompt[:, start : start + count]
            yield self.model.submit(*self._inputs(tokens, position + start, sampling, rows, end))
        for place in range(end, min(end + max_tokens - 1, self.context)):
            yield self.model.submit(*self._inputs(None, place, sampling, 1, place + 1))

    def _inputs(
        self, tokens: np.ndarray | None, position: int, sampling: Sampling, rows: int, text_length: int
    ) -> tuple[np.ndarray, ...]:
        length = text_length if self._takes_length else None
        return step_inputs(tokens, position, sampling, rows if self._pads else None, length)


def check_sizes(context: int, chunk: int) -> None:
    if not all(isinstance(size, int) and size > 0 for size in (context, chunk)):
        raise VkcoreError(f"context and chunk must be positive integers; got {context!r} and {chunk!r}.")
