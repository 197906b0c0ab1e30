"""Traces through the custom ops that libraries define, so that a program loads without those libraries."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from vkcore.compiler.capture import assumptions
from vkcore.compiler.capture.decompositions import Table
from vkcore.compiler.capture.explanations import is_installed
from vkcore.compiler.capture.exported import calls_in, fake_mode_of
from vkcore.compiler.capture.recipes import COMPOSITE, is_composite
from vkcore.compiler.capture.symbolic import key_of, tensors_in
from vkcore.program import aten
from vkcore.program.op_names import DEQUANTIZE
from vkcore.registry.discovery import installed


def decompositions_for(program: ExportedProgram, kept: Collection[str]) -> Table:
    """A decomposition for each custom op of the program that needs no import to run. Ops in `kept` stay whole."""
    calls = defaultdict(list)
    for node in calls_in(program):
        if isinstance(node.target, torch._ops.OpOverload) and not aten.is_built_in(node.target):
            calls[node.target].append(node)
    table: Table = {}
    for op, nodes in calls.items():
        if str(op) in kept or str(op) == DEQUANTIZE or op._schema.is_mutable:
            continue
        if is_composite(op):
            table[op] = op.py_kernels.get(COMPOSITE) or partial(op._op_dk, COMPOSITE)
        elif (body := _library_body(op)) and all(_traces(body, node, fake_mode_of(program)) for node in nodes):
            table[op] = body
    return table


def _library_body(op: Any) -> Callable[..., Any] | None:
    """The op's Python kernel, if an installed library defined it. Users' and plugins' ops are opaque on purpose."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    module = sys.modules.get(aten.defining_module(op) or "")
    if definition is None or not is_installed(getattr(module, "__file__", None) or ""):
        return None
    if any(plugin.package == getattr(module, "__name__", "").partition(".")[0] for plugin in installed().values()):
        return None
    return definition._backend_fns.get("cpu") or definition._backend_fns.get(None)


def _traces(body: Callable[..., Any], node: Any, mode: Any) -> bool:
    """Whether the kernel is plain tensor code: it reads no data, tests no size, and gives the declared shapes."""
    try:
        args, kwargs = map_arg((node.args, node.kwargs), lambda item: item.meta["val"])
        with mode, mode.shape_env.suppress_guards(), assumptions.recorded() as asked, _PlainCode():
            result = body(*args, **kwargs)
        return not asked and _shapes(result) == _shapes(node.meta["val"])
    except Exception:
        return False


def _shapes(result: Any) -> Any:
    return [(tensor.dtype, key_of(tuple(tensor.shape))) for tensor in tensors_in(result)]


class _PlainCode(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        reads_data = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        holds_tensor = not all(isinstance(tensor, FakeTensor) for tensor in tensors_in(args))
        if op is torch.ops.aten.index.Tensor:
            reads_data = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
        if reads_data or holds_tensor or op._schema.is_mutable or op.namespace not in ("aten", "prim", "prims"):
            raise NotImplementedError(op)
        return op(*args, **(kwargs or {}))
