"""Gives a graph's results the layout, device and gradient flag that they have in eager PyTorch."""

from typing import Any, NamedTuple

import torch

from vkcore.dynamo.caches import as_cache, is_row_write
from vkcore.dynamo.views import example_of
from vkcore.errors import VkcoreError


class _NoGradient(torch.autograd.Function):
    """A result that needs a gradient must fail in backward, not quietly contribute none."""

    @staticmethod
    def forward(context: Any, holder: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return holder[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        raise VkcoreError("The vkcore backend is for inference, and has no backward pass. Train without it.")


class Layout(NamedTuple):
    order: list[int] | None  # the axes from the outermost in memory, or None if that is their own order
    device: torch.device
    needs_gradient: bool
    is_cache: bool


def layout_of(output: Any) -> Layout | None:
    """`output` is one of a graph's results."""
    if not isinstance(example := example_of(output), torch.Tensor):
        return None
    strides = [(size.node.hint if isinstance(size, torch.SymInt) else size) for size in example.stride()]
    order = list(range(example.ndim))
    if all(strides):
        order.sort(key=lambda axis: -strides[axis])
    is_cache = any(is_row_write(user) and user.args[0] is output for user in output.users)
    return Layout(None if order == sorted(order) else order, example.device, example.requires_grad, is_cache)


def arranged(result: Any, layout: Layout | None) -> Any:
    """The layout matters because the code after a graph break may take views that no other layout allows."""
    if layout is None:
        return result
    order, device, needs_gradient, is_cache = layout
    result = torch.as_tensor(result)
    if order or device != result.device:
        axes = order or range(result.ndim)
        result = torch.empty_permuted(result.shape, list(axes), dtype=result.dtype, device=device).copy_(result)
    elif is_cache:
        result = as_cache(result)
    return _NoGradient.apply([result], torch.empty(0, requires_grad=True)) if needs_gradient else result
