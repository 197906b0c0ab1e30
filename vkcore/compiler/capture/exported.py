"""Reads the inputs of an ExportedProgram, and prepares them for being written to."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from vkcore.errors import VkcoreError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def inputs_of(program: ExportedProgram) -> list[tuple[Any, Any]]:
    """Each placeholder of the graph, with the InputSpec that says what it stands for."""
    return list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The placeholders of the call's arguments, without those of the weights and buffers."""
    return [node for node, spec in inputs_of(program) if spec.kind == InputKind.USER_INPUT]


def stored_tensors(program: ExportedProgram) -> dict[str, Any]:
    """The parameters, buffers and constants, by the name that their InputSpec gives."""
    return {**program.constants, **program.state_dict}


def calls_in(program: ExportedProgram) -> Iterator[Any]:
    """Every call in the graph and in its subgraphs."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def fake_mode_of(program: ExportedProgram) -> Any:
    """The FakeTensorMode that the program was traced under, or None if it holds no tensor."""
    values = pytree.tree_leaves([node.meta.get("val") for node in user_inputs(program)])
    if mode := torch._guards.detect_fake_mode(values):
        return mode
    modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in reversed(program.graph.nodes))
    return next(filter(None, modes), None)


def dim_names(program: ExportedProgram) -> dict[Any, str]:
    """The name of the Dim that each symbol stands for. `Dim.AUTO` has none, and a .pt2 file keeps none."""
    env: Any = getattr(fake_mode_of(program), "shape_env", None)
    names: dict[Any, str] = {}
    for source, text in env.source_name_to_debug_name.items() if env else ():
        if (symbol := env.source_to_var.get(source)) is not None:
            # A derived Dim is named by its formula, such as "2*n + 1", and its symbol is replaced likewise.
            roots, words = env.replace(symbol).free_symbols, re.findall(r"[^\W\d]\w*", text)
            if len(roots) == len(words) == 1:
                names.setdefault(*roots, *words)
    return names


def sharing_memory(program: ExportedProgram) -> Iterator[tuple[str, str]]:
    """The names of pairs of inputs, buffers or constants that lie in one storage."""
    owners: dict[StorageWeakRef, str] = {}
    stored = stored_tensors(program)
    for node, spec in inputs_of(program):
        tensor, name = stored.get(spec.target, node.meta.get("val")), spec.target or node.name
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if is_dense and (first := owners.setdefault(StorageWeakRef(tensor.untyped_storage()), name)) != name:
            yield first, name


def refuse_merged_inputs(program: ExportedProgram) -> None:
    examples = zip(user_inputs(program), pytree.tree_leaves(program.example_inputs), strict=False)
    for (one, x), (other, y) in combinations(examples, 2):
        if x is y and isinstance(x, torch.Tensor) and bool(one.users) != bool(other.users):
            raise VkcoreError(
                f"The program was exported with one tensor as both {one.name} and {other.name}, so it reads only one "
                "of them. Export it with a tensor for each."
            )


def constants_as_buffers(program: ExportedProgram) -> ExportedProgram:
    """A copy of the program whose constants may be written to.

    Export lifts a buffer that is reached through a plain attribute twice: as an unused buffer, and as a constant.
    PyTorch can remove neither a write to a constant nor a write to one of two inputs that share memory.
    """
    specs = program.graph_signature.input_specs
    if not any(spec.kind == InputKind.CONSTANT_TENSOR for spec in specs):
        return program
    clone = copy.copy(program)
    clone._state_dict, clone._constants = dict(program.state_dict), dict(program.constants)
    mutated = program.graph_signature.buffers_to_mutate.values()
    for node, spec in inputs_of(program):
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            home = clone._state_dict if spec.target in clone._state_dict else clone._constants
            is_used = node.users or spec.target in mutated
            if not is_used:
                home[spec.target] = torch.empty_like(home[spec.target])
            elif home[spec.target].requires_grad:
                home[spec.target] = home[spec.target].detach()
    specs = [
        dataclasses.replace(spec, kind=InputKind.BUFFER, persistent=False)
        if spec.kind == InputKind.CONSTANT_TENSOR
        else spec
        for spec in specs
    ]
    clone._graph_signature = dataclasses.replace(program.graph_signature, input_specs=specs)
    return clone
