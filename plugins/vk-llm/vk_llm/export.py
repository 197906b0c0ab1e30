"""Compiles a stock Transformers causal language model, with a KV cache and sampling, into one program."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import vkcore
from vk_llm import guard
from vk_llm.abilities import ANY_DISTANCE, CONTEXT_SIZE, Abilities
from vk_llm.calibration import checked_texts, step_calls
from vk_llm.decoder import DEFAULT_CHUNK, check_sizes
from vk_llm.inputs import step_inputs
from vk_llm.sampling import GREEDY, SETTINGS_SIZE
from vk_llm.stand_ins import exportable
from vk_llm.step import PAGED_CONVENTIONS, RING_CONVENTIONS, Probe, Step
from vk_llm.tracing import for_any_length, refusal
from vkcore import VkcoreError

EXAMPLE_LENGTH = 3  # torch.export treats a size as fixed if its example is 1, or if it can take only one value above 1
# Up to this context, sliding-window layers keep every token. A ring saves little there, and it has two costs: attention
# reads all of it whenever the window wraps, and a prompt that goes back by more than a chunk is partly read again.
_LONGEST_WITHOUT_RINGS = 8192
one_at_a_time = threading.RLock()  # compiling changes attributes of the model and of PyTorch for a while


def compile_decoder(
    model: Any,
    *,
    context: int,
    chunk: int = DEFAULT_CHUNK,
    max_context: int | None = None,
    calibration: Iterable[Sequence[int]] | None = None,
    **options: Any,
) -> vkcore.Program:
    """A program for `Decoder`, which takes 1 to `chunk` tokens a call and remembers `context` of them.

    It computes in float32 whatever the checkpoint's dtype. `options` go to `vkcore.compile`. A model whose results
    would differ from those of Transformers is refused.

    With `max_context`, the program can also be loaded with other contexts up to that, as far as the model allows:
    `Abilities.read(program.metadata)` tells which.

    `calibration` lists texts, each as its token ids, for `quantize=` to calibrate with. `vk_llm.calibration` can have
    the model sample some.
    """
    return compile_for(Target(Step, _compile_step), model, context, chunk, max_context, calibration, options)


class Target(NamedTuple):
    """A kind of program."""

    step: Callable[..., Step]  # takes the arguments of Step
    compile: Callable[[Step, Abilities, list[np.ndarray] | None, dict[str, Any]], vkcore.Program]
    pages: bool = False  # whether its cache may be paged
    rings: bool = True  # whether rings are better than pages, at a context that is long enough for them


def compile_for(
    target: Target,
    model: Any,
    context: int,
    chunk: int,
    max_context: int | None,
    calibration: Iterable[Sequence[int]] | None,
    options: dict[str, Any],
) -> vkcore.Program:
    """Compiles with the fastest convention that is right and that can be traced."""
    check_sizes(context, chunk)
    if max_context is not None and not (isinstance(max_context, int) and max_context >= context):
        raise VkcoreError(f"max_context must be an integer of at least the context, {context}; got {max_context!r}.")
    if any(module.training for module in model.modules()):
        raise VkcoreError("The model is in training mode. Call its eval() first.")
    if callable(progress := options.get("progress")):
        progress("checking the architecture")
    failure = None
    with one_at_a_time:
        probe = Probe.of(model)
        texts = None if calibration is None else checked_texts(calibration, probe.vocabulary)
        longest = max_context if context >= EXAMPLE_LENGTH else None
        without_rings = max(_LONGEST_WITHOUT_RINGS, 2 * (probe.window + chunk))
        rings = probe.window > 0 and context > without_rings
        first = PAGED_CONVENTIONS * (target.pages and not (rings and target.rings)) + RING_CONVENTIONS * rings
        if probe.window and longest and not rings:
            longest = min(longest, without_rings)
        for verdict in guard.verdicts(model, context, longest, must_check=probe.has_state, first=first):
            low, convention = min(max(verdict.low, EXAMPLE_LENGTH), context), verdict.convention
            most = 1 if convention.one_token else min(chunk, verdict.high)
            step = target.step(model, probe, context, convention, max(most, EXAMPLE_LENGTH))
            if low < verdict.high and not (convention.pages or step.whole_caches()):
                continue  # no buffer has a length to choose at load, and the next verdict has a fixed context
            rewind = 0 if probe.has_state else most if convention.rings else ANY_DISTANCE
            steady_length = step.rope.steady_length if step.rope else 0
            abilities = Abilities(most, convention.pads, low, verdict.high, rewind, step.overwritten(), steady_length)
            abilities = replace(abilities, switches_once=bool(step.rope and step.rope.switches_once))
            try:
                program = for_any_length(step, partial(target.compile, step, abilities, texts, options))
            except VkcoreError as error:
                if low < verdict.high:
                    continue  # the next verdict has a fixed context
                if error.__cause__ is None:
                    raise  # PyTorch could trace the model, so another convention would not help
                failure = failure or error
            else:
                if convention.one_token and chunk > 1:
                    warnings.warn(f"{type(model).__name__} can read a prompt only token by token.", stacklevel=3)
                return program
    raise refusal(type(model).__name__, failure) from failure


def _compile_step(
    step: Step, abilities: Abilities, texts: list[np.ndarray] | None, options: dict[str, Any]
) -> vkcore.Program:
    rows = EXAMPLE_LENGTH if abilities.pads else None
    example = step_inputs(np.zeros((1, EXAMPLE_LENGTH), np.int64), 0, GREEDY, rows, abilities.steady_length or None)
    length = torch.export.Dim("length", min=1, max=max(abilities.chunk, EXAMPLE_LENGTH))
    shapes = ({1: length}, None, {0: length + SETTINGS_SIZE} if abilities.pads else None, None)[: len(example)]
    if step.convention.one_token:
        example, shapes = step_inputs(None, 0, GREEDY), (None,) * len(example)
    options = options | {"metadata": {**(options.get("metadata") or {}), **abilities.as_metadata()}}
    if abilities.min_context < abilities.max_context:
        context = torch.export.Dim(CONTEXT_SIZE, min=abilities.min_context, max=abilities.max_context)
        options["dynamic_buffers"] = {name: {2: context} for name in step.whole_caches()}
    if texts is not None:
        options["calibration"] = list(step_calls(texts, abilities))
    with exportable(step.model):
        return vkcore.compile(step, tuple(map(torch.tensor, example)), dynamic_shapes=shapes, **options)
