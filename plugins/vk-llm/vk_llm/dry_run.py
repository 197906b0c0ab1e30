"""Calls a model for the shapes of its results alone, without reading its large weights."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vkcore.plugin import DEQUANTIZE

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = ("aten.mm.default", "aten.addmm.default", "aten.bmm.default")


def needs_dry_run(model: Any) -> bool:
    """A real call would widen every packed weight, and would fail on weights of mixed dtypes."""
    is_packed = any(buffer.dtype == torch.uint8 and buffer.ndim == 2 for buffer in model.buffers())
    return is_packed or len({weight.dtype for weight in model.parameters()}) > 1


def dry_run(model: Any, **arguments: Any) -> Any:
    """Fake tensors would not do, since some models branch on their positions."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    widened = {name: _blank(x.shape) if x.ndim > 1 else x.float() for name, x in tensors if x.dtype in _HALVES}
    with _SkippingWeights():
        return torch.func.functional_call(model, widened, kwargs=arguments)


class _SkippingWeights(TorchDispatchMode):
    """Packed weights come out as blanks, and products with a blank are not computed."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = str(op), kwargs or {}
        if name == "aten._grouped_mm.default" and _is_blank(args[1]):  # Its shape function refuses a blank's strides.
            return torch.zeros(len(args[0]), args[1].shape[-1])
        reads_blank = name in (*_PRODUCTS, "aten.index_select.default") and any(map(_is_blank, tree_leaves(args)))
        if name != DEQUANTIZE and not reads_blank:
            return op(*args, **kwargs)
        shape = op(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs).shape
        return torch.zeros(shape) if name in _PRODUCTS else _blank(shape)


def _blank(shape: torch.Size) -> torch.Tensor:
    """Zeros that take no memory."""
    return torch.zeros(()).expand(shape)


def _is_blank(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.ndim > 1 and item.is_floating_point() and not any(item.stride())
