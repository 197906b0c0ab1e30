"""Compiles a stock Transformers causal language model, with a KV cache and sampling, into one program."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import vkcore
from vk_llm import guard
from vk_llm.decoder import DEFAULT_CHUNK, check_sizes
from vk_llm.inputs import step_inputs
from vk_llm.sampling import GREEDY, SETTINGS_SIZE
from vk_llm.stand_ins import exportable
from vk_llm.step import Probe, Step
from vkcore import VkcoreError

_EXAMPLE_LENGTH = 3  # torch.export treats a size as fixed if its example is 1, or if it can take only one value above 1
_one_at_a_time = threading.RLock()  # compiling changes attributes of the model and of PyTorch for a while


def compile_decoder(model: Any, *, context: int, chunk: int = DEFAULT_CHUNK, **options: Any) -> vkcore.Program:
    """A program for `Decoder`, which takes 1 to `chunk` tokens a call and remembers `context` of them.

    It computes in float32 whatever the checkpoint's dtype. `options` go to `vkcore.compile`. A model whose results
    would differ from those of Transformers is refused.
    """
    check_sizes(context, chunk)
    if any(module.training for module in model.modules()):
        raise VkcoreError("The model is in training mode. Call its eval() first.")
    with _one_at_a_time:
        probe = Probe.of(model)
        failure = None
        for verdict in guard.verdicts(model, context):
            try:
                step = Step(model, probe, context, replace(verdict.convention, pads=False))
                return _compile_step(step, min(chunk, context), options)
            except VkcoreError as error:
                if error.__cause__ is None:  # PyTorch traced the model, so another convention would not help
                    raise
                failure = failure or error
    raise VkcoreError(f"{type(model).__name__} cannot be compiled with a KV cache. {failure}") from failure


def _compile_step(step: Step, chunk: int, options: dict[str, Any]) -> vkcore.Program:
    pads = step.convention.pads
    example = step_inputs(np.zeros((1, _EXAMPLE_LENGTH), np.int64), 0, GREEDY, _EXAMPLE_LENGTH if pads else None)
    length = torch.export.Dim("length", min=1, max=max(chunk, _EXAMPLE_LENGTH))
    shapes = ({1: length}, None, {0: length + SETTINGS_SIZE} if pads else None)
    with exportable(step.model):
        return vkcore.compile(step, tuple(map(torch.tensor, example)), dynamic_shapes=shapes, **options)
