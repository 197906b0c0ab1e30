"""Computes `.item()` on the host when its tensor depends only on inputs, so the call need not wait for the GPU."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from vkcore.plugin import INTEGERS, Graph, HostOp, Node, PassContext, Value, map_values

ITEM = "aten._local_scalar_dense.default"
_READERS = (ITEM, "aten._assert_async.default", "aten._assert_async.msg")
_EXACT = INTEGERS | {"bool", "int"}
_MAX_BUFFER = 64  # A buffer that the host reads has to live on the host, so it may have at most this many elements.


def _divide(left: np.ndarray, right: np.ndarray, mode: str) -> np.ndarray:
    if not right.all():
        raise ZeroDivisionError("integer division by zero")
    if mode == "remainder":
        return left % right
    return (left - np.fmod(left, right)) // right if mode == "trunc" else left // right


def _reduce(function: Callable[..., Any], x: np.ndarray, axes: Any = None, keep: bool = False, *_: Any) -> np.ndarray:
    return function(x, axis=None if axes in (None, ()) or not x.ndim else axes, keepdims=keep)


def _squeeze(x: np.ndarray, axes: Any) -> np.ndarray:
    return x.squeeze(tuple(axis for axis in np.atleast_1d(axes) if x.ndim and x.shape[axis] == 1))


# These only move elements, so they are exact for every dtype.
_MOVES: dict[str, Callable[..., Any]] = {
    "select.int": lambda x, axis, index: x.take(index, axis),
    "slice.Tensor": lambda x, axis, *bounds: np.moveaxis(np.moveaxis(x, axis, 0)[slice(*bounds)], 0, axis),
    "view.default": np.reshape,
    "unsqueeze.default": np.expand_dims,
    "squeeze.dim": _squeeze,
    "squeeze.dims": _squeeze,
    "permute.default": np.transpose,
}
# These get their first two arguments in the dtype of the result, as PyTorch's kernels do.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"add.{kind}": lambda x, y, alpha: x + y * np.asarray(alpha).astype(y.dtype) for kind in ("Tensor", "Scalar")},
    **{f"sub.{kind}": lambda x, y, alpha: x - y * np.asarray(alpha).astype(y.dtype) for kind in ("Tensor", "Scalar")},
    **{f"mul.{kind}": np.multiply for kind in ("Tensor", "Scalar")},
    **{f"div.{kind}_mode": _divide for kind in ("Tensor", "Scalar")},
    **{f"remainder.{kind}": partial(_divide, mode="remainder") for kind in ("Tensor", "Scalar")},
    **{f"bitwise_{name}.Tensor": getattr(np, f"bitwise_{name}") for name in ("and", "or")},
    **{f"{name}.default": getattr(np, name) for name in ("minimum", "maximum", "abs")},
    **{f"logical_{name}.default": getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    "floor_divide.default": partial(_divide, mode="floor"),
    "neg.default": np.negative,
}
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COMPARISONS = {f"{name}.{kind}": getattr(operator, name) for name in _RELATIONS for kind in ("Tensor", "Scalar")}
_OTHERS: dict[str, Callable[..., Any]] = {
    "_to_copy.default": lambda x, *_: x,
    "clamp.default": lambda x, low, high: np.clip(x.astype(np.int64), low, high),
    **{name: partial(_reduce, np.max) for name in ("max.default", "amax.default")},
    **{name: partial(_reduce, np.min) for name in ("min.default", "amin.default")},
    **{name: partial(_reduce, np.any) for name in ("any.default", "any.dim", "any.dims")},
    **{name: partial(_reduce, np.all) for name in ("all.default", "all.dim", "all.dims")},
}
_SUMS: dict[str, Any] = {"sum.dim_IntList": partial(_reduce, np.sum), "sum.default": lambda x, _: x.sum()}
_FUNCTIONS: dict[str, Callable[..., Any]] = _MOVES | _ARITHMETIC | _COMPARISONS | _OTHERS | _SUMS


def _evaluate(name: str, dtype: str, *args: Any) -> np.ndarray:
    """The ATen op `name` in NumPy, with a result of `dtype`."""
    if name in _ARITHMETIC:
        args = (*(np.asarray(arg).astype(dtype) for arg in args[:2]), *args[2:])
    elif name in _SUMS:
        args = (args[0].astype(dtype), *args[1:])
    with np.errstate(over="ignore"):
        result = np.asarray(_FUNCTIONS[name](*args))
    return result if name in _MOVES else result.astype(dtype)


def _is_exact(node: Node) -> bool:
    """Whether NumPy gives PyTorch's result bit for bit."""
    name = node.op.removeprefix("aten.")
    if name not in _FUNCTIONS or node.norm or node.epilogue:
        return False
    if name in _MOVES:
        return True
    if any(value.dtype not in _EXACT for value in (*node.inputs, node.output)):
        return False
    if any(isinstance(arg, float) for arg in node.args) or (name.endswith(".dims") and node["dim"] == ()):
        return False
    # NumPy and PyTorch promote differently when a tensor of a narrow dtype meets a number that it cannot hold.
    tensors = [value for value in node.inputs if not value.is_scalar]
    is_promoting = name in _COMPARISONS or name == "clamp.default"
    return not is_promoting or all(value.dtype == "int64" for value in tensors) or _fit(node.args, tensors[0].dtype)


def _fit(args: tuple[Any, ...], dtype: str) -> bool:
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return all(arg.dtype == dtype if isinstance(arg, Value) else arg is None or low <= arg <= high for arg in args)


def _starts_on_host(value: Value) -> bool:
    if value.mutable:
        return math.prod(value.shape) <= _MAX_BUFFER  # type: ignore[arg-type]
    return value.is_scalar or value.producer is None


def read_on_host(graph: Graph, context: PassContext) -> int:
    """Gives each `.item()` and tensor assert a host copy of the ops before it. Other readers keep the originals."""
    nodes = graph.nodes
    copies: dict[Value, Value] = {}
    if not any(node.op in _READERS for node in nodes):
        return 0
    for node in nodes:
        if _is_exact(node) and all(value in copies or _starts_on_host(value) for value in node.inputs):
            # A host copy takes the dtype of its result, followed by the arguments of the original.
            args = (node.output.dtype, *map_values(node.args, lambda value: copies.get(value, value)))
            copies[node.output] = graph.add(node.op.replace("aten.", "host."), args, node.output.like())
    readers = [node for node in nodes if node.op in _READERS and node.source in copies]
    for node in readers:
        graph.edit(node, source=copies[node.source])
    return len(readers)


def tensor_ops() -> Iterator[HostOp]:
    yield HostOp(ITEM, np.ndarray.item)
    for name in _FUNCTIONS:
        yield HostOp(f"host.{name}", partial(_evaluate, name))
