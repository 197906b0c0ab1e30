"""Gives a graph's results the layout, device and gradient flag that they have in eager PyTorch."""

from typing import Any

import torch

from vkcore.errors import VkcoreError


class _NoGradient(torch.autograd.Function):
    """A result that needs a gradient must fail in backward, not quietly contribute none."""

    @staticmethod
    def forward(context: Any, holder: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return holder[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        raise VkcoreError("The vkcore backend is for inference, and has no backward pass. Train without it.")


def layout_of(example: Any) -> tuple[list[int], torch.device, bool] | None:
    """A result's axes from the outermost in memory, its device, and whether it needs a gradient."""
    if not isinstance(example, torch.Tensor):
        return None
    strides = [(size.node.hint if isinstance(size, torch.SymInt) else size) for size in example.stride()]
    order = list(range(example.ndim))
    if all(strides):
        order.sort(key=lambda axis: -strides[axis])
    return order, example.device, example.requires_grad


def arranged(result: Any, layout: tuple[list[int], torch.device, bool] | None) -> Any:
    """The layout matters because the code after a graph break may take views that no other layout allows."""
    if layout is None:
        return result
    order, device, needs_gradient = layout
    result = torch.as_tensor(result)
    if order != sorted(order) or device != result.device:
        result = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=device).copy_(result)
    return _NoGradient.apply([result], torch.empty(0, requires_grad=True)) if needs_gradient else result
