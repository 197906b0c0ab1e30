"""The guard's check of a paged cache: two texts are read side by side, at different positions, in shuffled pages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from vk_llm.engine.inputs import StepInputs
from vk_llm.engine.sequence import Chunk, Sequence
from vk_llm.engine_steps import PagedStep
from vk_llm.step import Convention, Probe

_PAGE_SIZE = 3
_PADDING = 3
_LEFTOVER = 5  # stands for what earlier sequences left in the pools


def batch_logits(
    twin: Any, probe: Probe, convention: Convention, texts: list[list[int]]
) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Yields the number of one of the two texts, a position in it, and the logits that a PagedStep gave there."""
    length = len(texts[0])
    width = length // _PAGE_SIZE + 1  # A table may reach past the context.
    step, inputs = PagedStep(twin, probe, convention, _PAGE_SIZE, 2 * width + 4), StepInputs(2, _PAGE_SIZE, width)
    for pool in (*step.layers.buffers(), *step.states.buffers()):
        pool.fill_(_LEFTOVER)
    one, other = (
        Sequence(tokens, 0, slot=slot, pages=list(range(2 * width - slot, 0, -2)), source=3, target=1 + slot)
        for slot, tokens in enumerate(texts)
    )
    plan = [[(one, 5)], [(other, 2)], [(other, 3), (one, 6)], [(one, length - 2)], [(other, length - 3)]]
    for ends in [*plan, [(one, length - 1), (other, length - 2)], [(one, length)]]:
        chunks = [Chunk(sequence, sequence.computed, end, False) for sequence, end in ends]
        count = chunks[0].end - chunks[0].start
        rows = count + _PADDING * (convention.pads and count > 1)
        arrays = inputs.of(chunks, len(chunks) + (len(chunks) > 1), rows, width)
        for (sequence, end), logits in zip(ends, step.batch_logits(*map(torch.tensor, arrays)), strict=False):
            sequence.computed, sequence.source = end, sequence.target
            yield sequence.slot, end - 1, logits
