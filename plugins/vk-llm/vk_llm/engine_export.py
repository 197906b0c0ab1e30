"""Compiles a stock Transformers causal language model into a program for the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim

import vkcore
from vk_llm.abilities import CONTEXT_SIZE, Abilities
from vk_llm.decoder import DEFAULT_CHUNK
from vk_llm.engine import layout
from vk_llm.engine.inputs import whole_text
from vk_llm.engine.layout import PAGE_SIZE, Layout
from vk_llm.engine_steps import PagedStep, SingleStep
from vk_llm.export import EXAMPLE_LENGTH, Target, compile_for
from vk_llm.recipe import MAX_PARALLEL
from vk_llm.stand_ins import exportable
from vk_llm.step import Convention, Probe

_EXAMPLE_BATCH, _EXAMPLE_COUNT = 2, 5
_MOST_PAGES = 2**31 // PAGE_SIZE - 1


def compile_engine(
    model: Any,
    *,
    context: int,
    is_for_one: bool = False,
    chunk: int = DEFAULT_CHUNK,
    max_context: int | None = None,
    calibration: Iterable[Sequence[int]] | None = None,
    **options: Any,
) -> vkcore.Program:
    """As `compile_decoder`. The cache is paged if the model allows, and otherwise holds one sequence.

    A program that `is_for_one` sequence has rings instead of pages where `compile_decoder` would give it rings.
    """
    target = Target(_step, _compile_step, pages=True, rings=is_for_one)
    return compile_for(target, model, context, chunk, max_context, calibration, options)


def _step(model: Any, probe: Probe, context: int, convention: Convention, chunk: int) -> SingleStep:
    if convention.pages:
        return PagedStep(model, probe, convention, PAGE_SIZE, _EXAMPLE_COUNT)
    return SingleStep(model, probe, context, convention, chunk)


def _compile_step(
    step: Any, abilities: Abilities, texts: list[np.ndarray] | None, options: dict[str, Any]
) -> vkcore.Program:
    rows = 1 if step.convention.one_token else EXAMPLE_LENGTH
    length = Dim("length", min=1, max=max(abilities.chunk, EXAMPLE_LENGTH)) if rows > 1 else None
    shapes: tuple[Any, ...]
    if isinstance(step, PagedStep):
        narrowest, widest = _widths(abilities)
        batch = Dim("batch", min=1, max=MAX_PARALLEL)
        width = Dim("width", min=narrowest, max=max(widest, 4)) if narrowest < widest else None
        example = whole_text([0] * rows, PAGE_SIZE, max(narrowest, 4) if width else widest, _EXAMPLE_BATCH)
        shapes, buffers = ({1: batch, 2: length}, {0: batch}, {0: batch, 1: width}), _pools(step)
        page_bytes = _bytes_of_one(step.layers) // (2 if options.get("precision") == "fp16" else 1)
        described = Layout(len(step.logits), PAGE_SIZE, page_bytes, _bytes_of_one(step.states))
    else:
        example, shapes, buffers = whole_text([0] * rows, 0, 0), ({2: length}, None), {}
        if abilities.min_context < abilities.max_context:
            context = Dim(CONTEXT_SIZE, min=abilities.min_context, max=abilities.max_context)
            buffers = {name: {2: context} for name in step.whole_caches()}
        described = Layout(len(step.logits))
    metadata = {**(options.get("metadata") or {}), **abilities.as_metadata(), **described.as_metadata()}
    options = options | {"metadata": metadata} | ({"dynamic_buffers": buffers} if buffers else {})
    if texts is not None:
        options["calibration"] = list(_calibration_calls(texts, abilities, described))
    with exportable(step.model):
        return vkcore.compile(step, tuple(map(torch.tensor, example)), dynamic_shapes=shapes, **options)


def _widths(abilities: Abilities) -> tuple[int, int]:
    return -(-abilities.min_context // PAGE_SIZE), -(-abilities.max_context // PAGE_SIZE)


def _pools(step: PagedStep) -> dict[str, dict[int, Any]]:
    """The buffers whose first axis is chosen when the program is loaded."""
    counts = {
        "layers": Dim(layout.PAGE_COUNT, min=2, max=_MOST_PAGES),
        "states": Dim(layout.STATE_COUNT, min=2),
        "sampler": Dim(layout.SLOT_COUNT, min=1, max=MAX_PARALLEL),
    }
    return {name: {0: count} for part, count in counts.items() for name, _ in getattr(step, part).named_buffers(part)}


def _bytes_of_one(pools: torch.nn.Module) -> int:
    return sum(pool[0].nbytes for pool in pools.buffers())


def _calibration_calls(texts: list[np.ndarray], abilities: Abilities, described: Layout) -> Iterator[dict[str, Any]]:
    """Each call starts a sequence, so a long text is cut into several. A long and empty cache would waste time."""
    for text in texts:
        for start in range(0, len(text), abilities.chunk):
            tokens = text[start : start + abilities.chunk].tolist()
            context = max(len(tokens), abilities.min_context)
            width = -(-context // PAGE_SIZE)
            arrays = whole_text(tokens, described.page_size, width)
            call: dict[str, Any] = dict(zip(("rows", "control", "tables"), arrays, strict=False))
            if described.page_bytes:
                call[layout.PAGE_COUNT] = width + 1
            elif not described.page_size and abilities.min_context < abilities.max_context:
                call[CONTEXT_SIZE] = context
            yield call
