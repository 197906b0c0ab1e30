"""Runs a traced graph beside its module at a size of 0 or 1, to learn whether the graph is right there."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from vkcore.compiler.capture.assumptions import squeezed_axes, value_at
from vkcore.compiler.capture.exported import stored_tensors, user_inputs
from vkcore.compiler.capture.objects import opened
from vkcore.compiler.capture.symbolic import derived_size

_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2  # as fractions of the largest value


class _Interpreter(torch.fx.Interpreter):
    """Runs a graph as a compiled program would. Its tensors keep their ranks, so a squeeze drops no dynamic axis."""

    def __init__(self, program: ExportedProgram, sizes: Mapping[Any, int]) -> None:
        super().__init__(program.graph_module)
        self._sizes = sizes

    def run_node(self, node: Any) -> Any:
        if node.target is derived_size:
            from_data = {arg.meta["val"].node.expr: self.env[arg] for arg in node.args}
            return value_at(node.meta["val"].node.expr, {**self._sizes, **from_data})
        if getattr(node.target, "overloadpacket", None) is not torch.ops.aten.squeeze:
            return super().run_node(node)
        shape = node.args[0].meta["val"].shape
        axes = [axis for axis in squeezed_axes(node) if not isinstance(shape[axis], torch.SymInt)]
        return self.env[node.args[0]].squeeze(axes)


def agrees_at(
    module: torch.nn.Module, program: ExportedProgram, examples: Sequence[Any], sizes: Mapping[Any, int]
) -> bool:
    """Whether the results and the next state agree on the examples cut down to `sizes`, and on noisy copies of them."""
    traced = [node.meta.get("val") for node in user_inputs(program)]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            inputs = [_cut(example, fake, sizes) for example, fake in zip(examples, traced, strict=True)]
            return all(_agree(module, program, leaves, sizes) for leaves in (inputs, list(map(_noisy, inputs))))
    except Exception:  # if either side fails, nothing shows that the graph is right there
        return False


def _cut(example: Any, fake: Any, sizes: Mapping[Any, int]) -> Any:
    def size_of(size: Any, otherwise: Any) -> Any:
        return value_at(size.node.expr, sizes) if isinstance(size, torch.SymInt) else otherwise

    if not isinstance(example, torch.Tensor):
        return size_of(fake, example)
    part = example[tuple(slice(size_of(size, None)) for size in fake.shape)]
    return part.contiguous() if example.is_contiguous() else part


def _noisy(item: Any) -> Any:
    """Examples that hold only zeros or ones would hide many differences."""
    return item + torch.rand_like(item) if isinstance(item, torch.Tensor) and item.is_floating_point() else item


def _agree(module: torch.nn.Module, program: ExportedProgram, leaves: list[Any], sizes: Mapping[Any, int]) -> bool:
    signature, stored, given = program.graph_signature, stored_tensors(program), iter(leaves)
    inputs = [
        next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target] for spec in signature.input_specs
    ]
    with torch.random.fork_rng(devices=[]):
        outputs = list(zip(signature.output_specs, _Interpreter(program, sizes).run(*inputs), strict=True))
    names = (spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT)
    own = dict(zip(names, pytree.tree_map_only(torch.Tensor, torch.clone, leaves), strict=True))
    written = {spec.target for spec, _ in outputs}
    twin = copy.deepcopy(module, {id(x): x for name, x in module.named_parameters() if name not in written})
    args, kwargs = pytree.tree_unflatten(list(own.values()), program.call_spec.in_spec)
    results = pytree.tree_leaves(opened(twin(*args, **kwargs)))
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
