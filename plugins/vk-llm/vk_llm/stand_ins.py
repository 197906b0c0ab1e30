"""Stand-ins for mechanisms that many Transformers models share, and that do not export as they are.

Plugins add more through the entry points `vk_llm.stand_ins`. Each is a function like `exportable`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import importlib_metadata
import torch

from vk_llm.dynamic_rope import FOLLOWS_LENGTH
from vk_llm.errors import failing_as

GROUP = "vk_llm.stand_ins"


@contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Puts the stand-ins into the model, and takes them out again. `guard` checks that they change no result."""
    with ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
                stack.enter_context(patch.object(module, "forward", partial(_all_experts, module)))
            if (kind := getattr(module, "rope_type", None)) and hasattr(module, "config"):
                stack.enter_context(patch.object(module, "rope_type", _with_fixed_rates(kind)))
        for stand_ins in installed():
            stack.enter_context(stand_ins(model))
        yield


@cache
def installed() -> list[Callable[[Any], AbstractContextManager[None]]]:
    found = []
    for entry in sorted(importlib_metadata.entry_points(group=GROUP), key=lambda entry: entry.name):
        with failing_as(f"Cannot import the plugin {entry.name}", "Install it again."):
            found.append(entry.load())
    return found


def _with_fixed_rates(kind: Any) -> Any:
    """Some rotary embeddings change their rates once a sequence passes some length. This keeps the present rates.

    A short call, such as that of `Probe`, must come first: it sets the rates back to those for short sequences.
    """
    if isinstance(kind, dict):
        return {layer_type: _with_fixed_rates(item) for layer_type, item in kind.items()}
    return "default" if kind in FOLLOWS_LENGTH else kind


def _all_experts(experts: Any, states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A mixture of experts in plain ATen ops: every expert takes every token, and the chosen results are summed.

    vk-experts rewrites this to compute only the chosen results.
    Transformers' default calls a custom op, which a process that only loads the program does not know. Its other
    exportable form copies an expert's weights for each token, which no device could hold for a real model's prompt.
    """

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        matrices = getattr(experts, name)
        # The matrices are used as they lie, since the compiler would make a float32 copy of them to transpose them.
        y = torch.bmm(x, matrices) if experts.is_transposed else torch.bmm(matrices, x.transpose(1, 2)).transpose(1, 2)
        return y + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else y

    x = states.expand(experts.down_proj.shape[0], -1, -1)
    has_gate = getattr(experts, "has_gate", True)
    x = experts._apply_gate(project(x, "gate_up_proj")) if has_gate else experts.act_fn(project(x, "up_proj"))
    results = project(x, "down_proj")[chosen, torch.arange(states.shape[0])[:, None]]
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results.flatten(0, 1), chosen.flatten()).view_as(results)
    return (results * weights[..., None]).sum(1).to(states.dtype)
