"""The places where a model's Python code depends on a dynamic size.

PyTorch traces as if every dynamic size were at least 2, and keeps no record of the tests that this settles.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

Branches = dict[Any, str]  # a condition that held while tracing -> the function that tested it, with its module
_taken: ContextVar[Branches | None] = ContextVar("taken", default=None)


def is_known_shortcut(where: str) -> bool:
    """Transformers' decoders all test for a single token. Trying them would take a pass over gigabytes of weights."""
    return where.startswith("transformers.")


@contextmanager
def recorded() -> Iterator[Branches]:
    """The truth tests of symbolic numbers that code outside PyTorch makes in this thread."""
    originals = {kind: kind.__bool__ for kind in (torch.SymBool, torch.SymInt)}

    def test(number: Any) -> bool:
        result, caller, taken = originals[type(number)](number), sys._getframe(1), _taken.get()
        where = f"{caller.f_globals.get('__name__', '')}.{caller.f_code.co_qualname}"
        if taken is not None and not where.startswith("torch."):
            holds = number.node.expr if isinstance(number, torch.SymBool) else sympy.Ne(number.node.expr, 0)
            condition = holds if result else sympy.Not(holds)
            if condition not in taken or is_known_shortcut(taken[condition]):
                taken[condition] = where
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


def squeezed_axes(node: Any) -> list[int]:
    rank = node.args[0].meta["val"].ndim
    axes = node.args[1] if len(node.args) > 1 else range(rank)
    return [] if not rank else [axes] if isinstance(axes, int) else list(axes)


def squeezes(exported: ExportedProgram) -> Branches:
    """A squeeze drops a dynamic axis only where its size is 1, so it tests that size too."""
    branches: Branches = {}
    for node in exported.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            shape = node.args[0].meta["val"].shape
            for axis in squeezed_axes(node):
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
