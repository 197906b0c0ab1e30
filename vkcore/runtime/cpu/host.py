"""Runs the nodes outside GPU partitions: plugins' host ops, and the fallback to Python and PyTorch."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError, first_line
from vkcore.program import scalars
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Dim, Node, Value, map_values, values_in
from vkcore.program.report import describe
from vkcore.records import HostOp
from vkcore.registry.registry import Registry

_SCALAR_TYPES = {"int": int, "float": float, "bool": bool}


class HostStep:
    def __init__(self, node: Node, registry: Registry, isolate: bool = False) -> None:
        self.node = node
        self._is_flat = not any(isinstance(arg, tuple) and any(values_in(arg)) for arg in node.args)
        if node.place == "host":
            impl, _, reason = registry.choose(node)
            if not isinstance(impl, HostOp):
                raise VkcoreError(f"{describe(node)} cannot run: {reason}. Compile the model again.")
            self._function = impl.run
        else:
            self._function = _fallback(node, isolate)

    def run(self, host: MutableMapping[Value, Any]) -> None:
        node = self.node
        try:
            if self._is_flat:  # the usual case, and much faster
                results = self._function(*[host[arg] if type(arg) is Value else arg for arg in node.args])
            else:
                results = self._function(*map_values(node.args, host.__getitem__))
            results = results if isinstance(results, list) else [results] if node.outputs else []
            for value, result in zip(node.outputs, results, strict=True):
                # PyTorch's unused results, such as a norm's statistics, may differ from what it traced.
                is_unread = not value.users and not value.is_scalar and isinstance(result, np.ndarray)
                host[value] = result if is_unread else _checked(value, result)
        except VkcoreError:
            raise
        except Exception as error:
            raise VkcoreError(f"{describe(node)} failed: {first_line(error)}") from error


def _checked(value: Value, result: Any) -> Any:
    """Shaders trust the types in the graph, so nothing of another type may get past here."""
    if value.is_scalar:
        scalar = _SCALAR_TYPES[value.dtype](result)
        if value.dtype == "int" and not -(2**63) <= scalar < 2**63:
            raise OverflowError("the result does not fit in 64 bits")
        return scalar
    if not isinstance(result, np.ndarray):
        raise TypeError(f"it gave a {type(result).__name__}, not a tensor")
    sizes = zip(value.shape, result.shape, strict=False)
    if (
        result.dtype != NUMPY[value.dtype]
        or result.ndim != value.rank
        or any(a != b for a, b in sizes if not isinstance(a, Dim))
    ):
        raise ValueError(f"it gave {result.dtype}{list(result.shape)}, not {value.dtype}{list(value.shape)}")
    return result


def _guard(holds: bool, condition: str) -> None:
    if not holds:
        raise VkcoreError(
            f"The model was traced for sizes where {condition}, and these inputs break that. Compile for them."
        )


def _fallback(node: Node, isolate: bool) -> Callable[..., Any]:
    if node.op.startswith("sym."):
        if reason := scalars.objection(node):
            raise VkcoreError(f"{describe(node)} cannot run: {reason}. Compile the model again.")
        return _guard if node.op == scalars.GUARD else scalars.function_for(node)
    try:
        from vkcore.program import aten
    except ImportError as error:
        raise VkcoreError(f"This program runs {node.op} in PyTorch, which is not installed. Install torch.") from error
    op = aten.lookup(node.op)
    if op is None:
        raise VkcoreError(f"PyTorch has no op {node.op}. {aten.cure_for_missing(node.reason)}")
    if reason := aten.impurity(op):
        raise VkcoreError(f"The program holds {node.op}, which is refused: {reason}.")
    if isolate and aten.is_built_in(op):  # the user's own ops are trusted, and exist only in this process
        from vkcore.runtime.cpu import isolation

        isolation.prepare()
        return lambda *args: isolation.run(node.op, op, args)
    return lambda *args: aten.run(op, args)
