"""Compares resize functions with the shapes that PyTorch gives."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from vkcore.kernel.resize import output_shapes
from vkcore.kernel.tensor import Tensor
from vkcore.program.arrays import dtype_name
from vkcore.program.graph import Node, Value
from vkcore.registry import selection
from vkcore.testing.staleness import require_current_shaders


def assert_resizes(op: str, function: Callable[..., Any], cases: Iterable[Sequence[Any]]) -> None:
    """For each list of arguments, the op's resize functions give the shapes of `function`'s results.

    Where `function` raises, they must raise ValueError. Nothing is compiled, and no driver is needed.
    """
    require_current_shaders()
    registry = selection.for_compile(None, ())
    if op not in registry.resizers:
        raise AssertionError(f"no enabled plugin gives a resize function for {op}")
    owners = [registry.resizers[op][0], *(plugin for plugin, _ in registry.impls.get(op, ()))]
    resizers = dict(registry.resizer(plugin, op) for plugin in owners)
    cases = list(cases)
    assert cases, "there is no case to compare"
    for case in cases:
        args = _planned(tuple(case))
        shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{dtype_name(x.dtype)}{list(x.shape)}", list(case))
        try:
            results = pytree.tree_leaves(function(*case))
        except (RuntimeError, ValueError, IndexError):
            results = None
        for plugin, resizer in resizers.items():
            try:
                if results is None:
                    shapes = resizer.function(*args)
                else:
                    outputs = tuple(Value(dtype_name(x.dtype), tuple(x.shape)) for x in results)
                    shapes = output_shapes(Node(op, (), outputs), resizer, args)
            except ValueError as error:
                if results is not None:
                    raise AssertionError(f"{op} of {plugin}, at {shown}: {error}") from error
                continue
            if results is None:
                raise AssertionError(f"{op} of {plugin}, at {shown}: PyTorch refuses these, but it gives {shapes}")


def _planned(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return Tensor.allocate(tuple(arg.shape), dtype_name(arg.dtype))
    if isinstance(arg, tuple | list):
        return tuple(map(_planned, arg))
    return dtype_name(arg) if isinstance(arg, torch.dtype) else arg
