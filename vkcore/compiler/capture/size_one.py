"""Tries a traced graph beside its module at a dynamic size of 1, where the module's Python goes another way."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from vkcore.compiler.capture.branches import squeezed_axes

_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2  # of the largest value


class _AtTracedRanks(torch.fx.Interpreter):
    """A program's tensors keep the ranks that they were traced with, so its squeeze never drops a dynamic axis."""

    def run_node(self, node: Any) -> Any:
        if getattr(node.target, "overloadpacket", None) is not torch.ops.aten.squeeze:
            return super().run_node(node)
        shape = node.args[0].meta["val"].shape
        axes = [axis for axis in squeezed_axes(node) if not isinstance(shape[axis], torch.SymInt)]
        return self.env[node.args[0]].squeeze(axes)


def agrees_at_one(module: torch.nn.Module, program: ExportedProgram, examples: Sequence[Any], symbol: Any) -> bool:
    """Whether the results and the next state agree on the examples, cut down, and on noisy copies of them."""
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    traced = [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            inputs = [_cut(example, fake, symbol) for example, fake in zip(examples, traced, strict=True)]
            return all(_agree(module, program, leaves) for leaves in (inputs, list(map(_noisy, inputs))))
    except Exception:  # then nothing shows that the graph is right there
        return False


def _cut(example: Any, fake: Any, symbol: Any) -> Any:
    def at_one(size: Any, otherwise: Any) -> Any:
        varies = isinstance(size, torch.SymInt) and symbol in size.node.expr.free_symbols
        return int(size.node.expr.subs(symbol, 1)) if varies else otherwise

    if not isinstance(example, torch.Tensor):
        return at_one(fake, example)
    return example[tuple(slice(at_one(size, None)) for size in fake.shape)]


def _noisy(item: Any) -> Any:
    """Zeros or ones would hide many a difference."""
    return item + torch.rand_like(item) if isinstance(item, torch.Tensor) and item.is_floating_point() else item


def _agree(module: torch.nn.Module, program: ExportedProgram, leaves: list[Any]) -> bool:
    signature, stored, given = program.graph_signature, {**program.constants, **program.state_dict}, iter(leaves)
    inputs = [
        next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target] for spec in signature.input_specs
    ]
    with torch.random.fork_rng(devices=[]):
        outputs = list(zip(signature.output_specs, _AtTracedRanks(program.graph_module).run(*inputs), strict=True))
    names = (spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT)
    own = dict(zip(names, pytree.tree_map_only(torch.Tensor, torch.clone, leaves), strict=True))
    written = {spec.target for spec, _ in outputs}
    twin = copy.deepcopy(module, {id(x): x for name, x in module.named_parameters() if name not in written})
    args, kwargs = pytree.tree_unflatten(list(own.values()), program.call_spec.in_spec)
    results = pytree.tree_leaves(twin(*args, **kwargs))
    pairs = list(zip((item for spec, item in outputs if spec.kind == OutputKind.USER_OUTPUT), results, strict=True))
    for spec, item in outputs:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            pairs.append((item, own[spec.target]))
        elif spec.kind != OutputKind.USER_OUTPUT:
            pairs.append((item, attrgetter(spec.target)(twin)))
    return all(_is_close(*pair) for pair in pairs)


def _is_close(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return type(ours) is type(theirs) and ours == theirs
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (ours.is_floating_point() or ours.is_complex()) or not ours.numel():
        return torch.equal(ours, theirs)
    slack = (_TOLERANCE if ours.itemsize > 2 else _HALF_TOLERANCE) * float(theirs.abs().nan_to_num(0, 0).max())
    return torch.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)
