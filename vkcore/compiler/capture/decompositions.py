"""Which ATen ops are broken up while tracing."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from vkcore.errors import VkcoreError
from vkcore.program import aten
from vkcore.records import Decomposition
from vkcore.registry.registry import Registry

Table = dict[Any, Callable[..., Any]]


def table_for(registry: Registry) -> Table:
    """PyTorch's table down to Core ATen, less the ops that plugins implement, plus what they ask for. Shared."""
    # An op may be missing from this version of PyTorch, or be defined by a module that is imported only later.
    asked = frozenset(item for item in registry.decompositions.values() if aten.lookup(item[1].op))
    return _table(frozenset(registry.impls), asked)


@lru_cache(maxsize=16)
def _table(kept: frozenset[str], asked: frozenset[tuple[str, Decomposition]]) -> Table:
    table = {
        op: function
        for op, function in torch.export.default_decompositions().materialize().items()
        if str(op) not in kept
    }
    table[torch.ops.aten.resize.default] = _resize
    table[torch.ops.aten.unique_consecutive.default] = _unique_consecutive
    for op in [op for op in table if str(op).startswith(("aten.linspace.", "aten.logspace."))]:
        table[op] = partial(_unless_integral, table[op])
    for plugin, record in asked:
        op = aten.lookup(record.op)
        if record.op in kept:
            continue  # a kernel takes it whole
        function = record.function or table.get(op) or torch._decomp.decomposition_table.get(op)
        if function is None:
            raise VkcoreError(f"Plugin {plugin} asks for PyTorch's decomposition of {record.op}, which has none.")
        table[op] = function
    return table


def _unique_consecutive(x: Any, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    """PyTorch traces the wrong rank for a last axis that is named -1."""
    if dim is None or dim >= 0 or not x.dim():
        return NotImplemented
    return torch.ops.aten.unique_consecutive(x, return_inverse, return_counts, dim + x.dim())


def _resize(x: Any, size: Any, *, memory_format: Any = None) -> Any:
    """`resize_` keeps the storage, which only as_strided can name in a graph. New elements are zeros."""
    if memory_format is None and list(size) == list(x.shape):
        return x.clone()
    count, layouts = math.prod(size), torch._prims_common
    stored = x.as_strided([torch.sym_min(count, x.numel())], [1])
    is_plain = memory_format in (None, torch.contiguous_format)
    strides = (layouts.make_contiguous_strides_for if is_plain else layouts.make_channels_last_strides_for)(size)
    return torch.constant_pad_nd(stored, [0, count - stored.numel()]).as_strided(size, strides)


def _unless_integral(decomposition: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """PyTorch's decompositions of evenly spaced integers round otherwise than its kernels do."""
    dtype = options.get("dtype")
    is_integral = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    return NotImplemented if is_integral else decomposition(*args, **options)
