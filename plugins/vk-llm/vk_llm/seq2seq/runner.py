"""Calls a program from `compile_seq2seq` for the engine, which sees a prompt and its reply as one sequence."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import vkcore
from vk_llm.abilities import CONTEXT_SIZE, Abilities
from vk_llm.chunks import usual_lengths
from vk_llm.engine.engine import Engine
from vk_llm.engine.layout import SAMPLED, SAMPLER
from vk_llm.engine.runner import Runner
from vk_llm.engine.sequence import Chunk, Sequence
from vk_llm.requests import Request
from vk_llm.seq2seq.layout import CONTROL_WORDS, Description
from vk_llm.slot_sampling import IGNORED, settings_row, slot_contents

_LONGEST_PREPARED = 512  # A longer prompt is planned when it comes, since its plan holds much memory.


def load_seq2seq(
    program: Path | vkcore.Program,
    metadata: Mapping[str, str],
    context: int,
    device: int | str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Engine:
    """`metadata` is the program's, which is needed before it is loaded."""
    abilities, description = Abilities.read(metadata), Description.read(metadata)
    assert abilities and description
    sizes = {CONTEXT_SIZE: context} if abilities.min_context < abilities.max_context else {}
    model = vkcore.load(program, device, progress=progress, sizes=sizes)
    return Engine(Seq2SeqRunner(model, context, description), FreshMemory())


def control_of(settings: np.ndarray, token: int, position: int, reply_start: int, draws: bool = True) -> np.ndarray:
    """The argument of `decode`. `settings` comes from `settings_row`."""
    control = np.concatenate([settings, (token, position, reply_start)])
    control[0] = position + 1 if draws else IGNORED
    return control[None]


class Seq2SeqRunner(Runner):
    """It runs one sequence at a time. The whole prompt is one chunk, which goes to the encoder."""

    continues_prompts = False

    def __init__(self, model: vkcore.Model, context: int, description: Description) -> None:
        super().__init__(model, context, 1)
        self.lengths = usual_lengths(context)[1:]  # The encoder takes at least two tokens.
        self._opening, self._padding = description.opening, description.padding
        self._encode, self._decode = model.methods["encode"], model.methods["decode"]
        self._settings, self._prompt_length = np.zeros(0, np.int64), 0  # of the running sequence

    def longest(self, prompt_length: int) -> int:
        return prompt_length + self.context + 1 - len(self._opening)

    def prepare(self, prompt_length: int | None = None, progress: Callable[[int, int], None] | None = None) -> None:
        lengths = [prompt_length] if prompt_length else [n for n in self.lengths if n <= _LONGEST_PREPARED]
        self._encode.prepare([self._source([0] * length) for length in lengths], progress)
        self._decode.prepare([(np.zeros((1, CONTROL_WORDS), np.int64),)], progress)

    def start(self, sequence: Sequence, request: Request) -> None:
        sampling, opening = request.sampling, self._opening
        self._settings = settings_row(sampling, 0, logprobs=request.logprobs, is_masked=request.grammar is not None)
        self._prompt_length = len(sequence.tokens)
        for name, row in slot_contents(sampling, self.layout.vocabulary, opening, []).items():
            self.model.write_buffer(SAMPLER + name, row, row=0)
        self._encode.submit(*self._source(sequence.tokens))
        for position, token in enumerate(opening[:-1]):
            self._decode.submit(control_of(self._settings, token, position, len(opening), draws=False))

    def submit(self, chunks: list[Chunk]) -> Any:
        drawn, reply_start = chunks[0].end - self._prompt_length, len(self._opening)
        token = SAMPLED if drawn else self._opening[-1]
        return self._decode.submit(control_of(self._settings, token, reply_start - 1 + drawn, reply_start))

    def _source(self, tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
        padded = np.full((1, self.lengths[bisect_left(self.lengths, len(tokens))]), self._padding, np.int64)
        padded[0, : len(tokens)] = tokens
        return padded, np.array(len(tokens), np.int64)


class FreshMemory:
    """The engine's Memory for a cache that holds one sequence, and keeps nothing that another could use."""

    def admit(self, sequence: Sequence, spare: int) -> bool:
        return True

    def grow(self, sequence: Sequence) -> bool:
        return True

    def next_stop(self, sequence: Sequence) -> int:
        return sequence.length

    def advanced(self, sequence: Sequence) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        pass

    def forget(self) -> None:
        pass
