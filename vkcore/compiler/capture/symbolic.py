"""Describes traced tensors and numbers by their sympy expressions, so that equal calls can be recognised."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_impls import fast_detach

from vkcore.compiler.capture.exported import SYMBOLIC

# For each class of sympy expression that a program can evaluate, the name of the `sym.` op that does so.
FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "And": "and",
    "Or": "or",
}
_LITERALS = (bool, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def derived_size(*from_data: int) -> int:
    """The target of an FX node whose "val" is an expression of the inputs' sizes and of the node's arguments."""
    raise NotImplementedError


def is_computable(expr: Any) -> bool:
    if expr.is_Symbol or expr.is_Integer:
        return bool(expr.is_integer)
    name = FUNCTIONS.get(type(expr).__name__)
    return bool(name) and all(map(is_computable, expr.args)) and (name != "pow" or bool(expr.args[1].is_nonnegative))


def key_of(item: Any) -> Any:
    """Two arguments with the same key cannot be told apart by an op that reads no data. Raises TypeError if unsure."""
    if isinstance(item, _LITERALS):
        return item if type(item) is int else (type(item), item)
    if isinstance(item, torch.Tensor):
        layout = key_of((*item.shape, *item.stride(), item.storage_offset()))
        return type(item), item.dtype, item.device, item.requires_grad, item.is_conj(), item.is_neg(), layout
    if isinstance(item, SYMBOLIC):
        return type(item), item.node.expr
    if isinstance(item, list | tuple):
        return tuple(map(key_of, item))
    if isinstance(item, float | complex):
        return type(item), repr(item)  # 0.0 and -0.0 are equal, and NaN is not equal to itself
    raise TypeError(f"a {type(item).__name__} has no key")


def symbols_of(item: Any) -> frozenset[Any]:
    """The symbols in a number, in a tensor's shape, or in a list of those."""
    if isinstance(item, SYMBOLIC):
        return frozenset(item.node.expr.free_symbols)
    parts = item.shape if isinstance(item, torch.Tensor) else item if isinstance(item, list | tuple) else ()
    return frozenset().union(*map(symbols_of, parts))


def tensors_in(item: Any) -> list[Any]:
    if isinstance(item, list | tuple):
        return [tensor for part in item for tensor in tensors_in(part)]
    return [item] if isinstance(item, torch.Tensor) else []


def twin(tensor: Any) -> Any:
    """Another fake tensor with the same shape, strides and storage. Making one anew would redo the symbolic sums."""
    result = fast_detach(tensor.fake_mode, tensor)
    return result.requires_grad_() if tensor.requires_grad else result
