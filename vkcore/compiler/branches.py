"""The places where a model's Python code depends on a dynamic size.

PyTorch traces as if every dynamic size were at least 2, and keeps no record of the tests that this settles.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from threading import RLock
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

Branches = dict[Any, str]  # a condition that held while tracing -> the function that tested it
_taken: ContextVar[Branches | None] = ContextVar("taken", default=None)
_patching = RLock()


@contextmanager
def recorded() -> Iterator[Branches]:
    """The truth tests of symbolic numbers that code outside PyTorch makes in this thread."""
    with _patching:
        originals = {kind: kind.__bool__ for kind in (torch.SymBool, torch.SymInt)}

        def test(number: Any) -> bool:
            result, caller, taken = originals[type(number)](number), sys._getframe(1), _taken.get()
            if taken is not None and caller.f_globals.get("__name__", "").partition(".")[0] != "torch":
                holds = number.node.expr if isinstance(number, torch.SymBool) else sympy.Ne(number.node.expr, 0)
                taken.setdefault(holds if result else sympy.Not(holds), caller.f_code.co_qualname)
            return result

        branches: Branches = {}
        token = _taken.set(branches)
        try:
            for kind in originals:
                kind.__bool__ = test
            yield branches
        finally:
            for kind, original in originals.items():
                kind.__bool__ = original
            _taken.reset(token)


def squeezes(exported: ExportedProgram) -> Branches:
    """A squeeze drops a dynamic axis only where its size is 1, so it tests that size too."""
    branches: Branches = {}
    for node in exported.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
                if isinstance(shape[axis], torch.SymInt):
                    branches[sympy.Ne(shape[axis].node.expr, 1)] = "squeeze"
    return branches


def stored_guards(exported: ExportedProgram) -> list[Any]:
    """What an earlier export assumed. A saved program keeps that only as the Python that its `module()` runs."""
    inputs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    leaves = [node.meta.get("val") for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
    if not (sources := getattr(exported, "_guards_code", None)):
        return []
    args, kwargs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
    names = exported.module_call_graph[0].signature.forward_arg_names or ()
    scope = {"args": args, "kwargs": kwargs, "flat_args": leaves, **dict(zip(names, args, strict=False)), **kwargs}
    with recorded() as taken:
        for source in sources:
            with suppress(LookupError, AttributeError, TypeError, NameError):  # it speaks of something else than inputs
                bool(eval(source, {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": scope}))
    return list(taken)
