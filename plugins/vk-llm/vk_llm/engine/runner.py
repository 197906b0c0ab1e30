"""Calls a program from `compile_engine`. Its steps have only a few shapes, so that few plans serve them all."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from vk_llm.abilities import Abilities
from vk_llm.chunks import cut, usual_lengths
from vk_llm.engine.inputs import StepInputs, whole_text
from vk_llm.engine.layout import SAMPLER, Layout
from vk_llm.engine.sequence import Chunk, Sequence
from vk_llm.requests import Request
from vk_llm.slot_sampling import MASKS, settings_row, slot_contents

if TYPE_CHECKING:
    from vkcore import Model

# A step that decodes shows the model only this many keys if they suffice, or else the least of 4, 16... times as many.
_FEWEST_KEYS, _KEYS_GROWTH = 1024, 4


class Runner:
    continues_prompts = True  # whether a reply goes on from its prompt, in one text

    def __init__(self, model: Model, context: int, slots: int) -> None:
        abilities, self.layout = Abilities.read(model.metadata), Layout.read(model.metadata)
        assert abilities
        self.model, self.abilities, self.context, self.slots = model, abilities, context, slots
        self.lengths, self._batches = usual_lengths(min(abilities.chunk, context)), usual_lengths(slots)
        keys, size = [context], self.layout.page_size
        while size and (fewer := _FEWEST_KEYS * _KEYS_GROWTH ** (len(keys) - 1)) < context:
            keys.insert(-1, max(fewer, abilities.min_context))
        self._widths = [-(-count // size) if size else 0 for count in keys]
        self._inputs = StepInputs(slots, size, self._widths[-1])
        self._masks = np.zeros((slots, -(-self.layout.vocabulary // 32)), np.int32)

    def longest(self, prompt_length: int) -> int:
        """The most tokens of a prompt and its reply. The last token of a reply is never read, so it needs no room."""
        return self.context + 1

    def prepare(self, prompt_length: int | None = None, progress: Callable[[int, int], None] | None = None) -> None:
        """Makes the plans and pipelines of every step, or only those that one prompt of that length starts with."""
        lengths, batches, widths = self.lengths, self._batches, self._widths
        if prompt_length is not None:
            lengths = [chunk.rows for chunk in cut(prompt_length, self.lengths, self.abilities.pads)]
            batches, widths = [1], [self._width(prompt_length // (self.layout.page_size or 1) + 1)]
        shapes = {(1, rows, self._widths[-1]) for rows in lengths if rows > 1}
        shapes |= {(batch, 1, width) for batch in batches for width in widths}
        size = self.layout.page_size
        calls = [whole_text([0] * rows, size, width, batch) for batch, rows, width in sorted(shapes)]
        self.model.prepare(calls, progress)

    def start(self, sequence: Sequence, request: Request) -> None:
        """Sets up the slot that a sequence has been given."""
        slot, sampling, is_masked = sequence.slot, request.sampling, request.grammar is not None
        self._inputs.start(slot, settings_row(sampling, slot, logprobs=request.logprobs, is_masked=is_masked))
        reply = sequence.tokens[len(request.prompt) :]
        for name, row in slot_contents(sampling, self.layout.vocabulary, request.prompt, reply).items():
            self.model.write_buffer(SAMPLER + name, row, row=slot)

    def mask_of(self, sequence: Sequence) -> np.ndarray:
        """The bits of the tokens that the sequence may draw. Fill them, and then call `write_masks`."""
        return self._masks[sequence.slot]

    def write_masks(self) -> None:
        self.model.write_buffer(SAMPLER + MASKS, self._masks)

    def submit(self, chunks: list[Chunk]) -> Any:
        """Queues a step. Its result has a row of the sampler's for each chunk."""
        rows = self.lengths[bisect_left(self.lengths, chunks[0].end - chunks[0].start)]
        batch = self._batches[bisect_left(self._batches, len(chunks))]
        width = self._widths[-1] if rows > 1 else self._width(max([len(chunk.sequence.pages) for chunk in chunks]))
        return self.model.submit(*self._inputs.of(chunks, batch, rows, width))

    def _width(self, pages: int) -> int:
        return self._widths[min(bisect_left(self._widths, pages), len(self._widths) - 1)]
