"""Exports a model, and brings it down to functional ATen ops."""

from __future__ import annotations

import copy
import dataclasses
import gc
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from vkcore.compiler.capture import attributes, branches
from vkcore.compiler.capture.decompositions import table_for
from vkcore.errors import VkcoreError, first_line
from vkcore.registry.registry import Registry

_NAMES_SHOWN = 4


@dataclasses.dataclass
class Traced:
    program: ExportedProgram
    positions: list[str] | None  # the names of forward's positional parameters, if known
    exact_bounds: bool  # every lower bound is the user's own, not export's guess of 2
    branches: branches.Branches
    notes: list[str]  # for the report
    stored_guards: Sequence[Any] = ()
    module: torch.nn.Module | None = None
    examples: Sequence[Any] = ()  # the module's arguments, flattened


@contextmanager
def _without_overheads() -> Iterator[None]:
    """Tracing makes millions of long-lived objects, and a stack trace for each node that nothing here reads."""
    was_collecting = gc.isenabled()
    # Older versions of torch have no such setting.
    config: Any = getattr(torch.fx, "config", None)
    usual = getattr(config, "do_not_emit_stack_traces", None)
    try:
        gc.disable()
        if usual is not None:
            config.do_not_emit_stack_traces = True
        yield
    finally:
        if usual is not None:
            config.do_not_emit_stack_traces = usual
        if was_collecting:
            gc.enable()


@_without_overheads()
def trace(
    model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, registry: Registry
) -> Traced:
    if isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes is not None:
            raise VkcoreError(
                "An ExportedProgram has its inputs and shapes already: pass no args, kwargs or dynamic_shapes."
            )
        _refuse_merged_inputs(model)
        traced = Traced(model, None, False, {}, [], branches.stored_guards(model))
    elif isinstance(model, torch.jit.ScriptModule):
        raise VkcoreError("torch.export cannot trace TorchScript. Pass the nn.Module that it was made from.")
    elif isinstance(model, torch.nn.Module):
        if not isinstance(args, tuple | list) and (args is not None or kwargs is None):
            raise VkcoreError("args must be a tuple of example inputs, such as (x,).")
        with _failing_as("torch.export could not trace the model"), torch.no_grad():
            traced = _export(model, tuple(args or ()), dict(kwargs or {}), dynamic_shapes)
    else:
        raise VkcoreError(f"compile takes an nn.Module or an ExportedProgram, not a {type(model).__name__}.")
    traced.branches |= branches.squeezes(traced.program)
    with _failing_as("PyTorch could not decompose the exported program"), torch.no_grad():
        exported = _constants_as_buffers(traced.program)
        try:
            traced.program = exported.run_decompositions(dict(table_for(registry)))
        except Exception as error:
            # How PyTorch fails on a write to one of two inputs that overlap.
            if "expected compiled_fn" in str(error) and (names := _overlapping(exported)):
                raise VkcoreError(
                    f"{names} share memory, and the model writes to such a tensor. Give each its own, with clone()."
                ) from error
            raise
    return traced


def _export(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> Traced:
    if isinstance(shapes, torch.export.ShapesCollection):  # it knows tensors by identity, which may change below
        shapes = shapes.dynamic_shapes(model, args, kwargs)
    args, kwargs = _distinct((args, kwargs), model)
    with attributes.restored(model), attributes.assignments(model) as changes, branches.recorded() as taken:
        exported = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    carried, frozen = attributes.missed_state(model, exported, changes)
    if carried:
        with attributes.restored(model):
            for module, name in carried:
                module.register_buffer(name, vars(module).pop(name), persistent=False)
            return _export(model, args, kwargs, shapes)
    parameters = inspect.signature(model.forward).parameters.values()
    positions = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    exact_bounds = all(spec is None or isinstance(spec, int | torch.export.Dim) for spec in pytree.tree_leaves(shapes))
    notes = []
    if frozen:
        names = ", ".join(frozen[:_NAMES_SHOWN]) + (" and more" if frozen[_NAMES_SHOWN:] else "")
        notes.append(f"forward assigns {names}. Every call starts from the present values: keep state in buffers.")
    return Traced(exported, positions, exact_bounds, taken, notes, (), model, pytree.tree_leaves((args, kwargs)))


def _distinct(examples: Any, model: torch.nn.Module) -> Any:
    """Export takes a tensor that it meets twice for one input, and the graph would never read the other."""
    seen = set(map(id, attributes.held_tensors(model).values()))
    leaves, nesting = pytree.tree_flatten(examples)
    repeated = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and id(leaf) in seen:
            repeated.append(index)
        seen.add(id(leaf))
    for index in repeated:
        leaves[index] = leaves[index].clone()
    return pytree.tree_unflatten(leaves, nesting) if repeated else examples


def _refuse_merged_inputs(exported: ExportedProgram) -> None:
    inputs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    nodes = [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
    examples = zip(nodes, pytree.tree_leaves(exported.example_inputs), strict=False)
    for (one, x), (other, y) in combinations(examples, 2):
        if x is y and isinstance(x, torch.Tensor) and bool(one.users) != bool(other.users):
            raise VkcoreError(
                f"The program was exported with one tensor as both {one.name} and {other.name}, so it reads only one "
                "of them. Export it with a tensor for each."
            )


def _overlapping(exported: ExportedProgram) -> str:
    """The names of the first two inputs, buffers or constants that lie in one storage."""
    owners: dict[StorageWeakRef, str] = {}
    stored = {**exported.constants, **exported.state_dict}
    for node, spec in zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    ):
        tensor, name = stored.get(spec.target, node.meta.get("val")), spec.target or node.name
        if (
            isinstance(tensor, torch.Tensor)
            and (first := owners.setdefault(StorageWeakRef(tensor.untyped_storage()), name)) != name
        ):
            return f"{first} and {name}"
    return ""


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warning about its own internals
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")  # dealt with here
            yield
    except VkcoreError:
        raise
    except Exception as error:
        raise VkcoreError(f"{what}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """Export's word on dynamic sizes starts with advice on logging; what is wrong follows, as a list."""
    items = re.findall(r"^ +- (.+)", str(error), re.MULTILINE)
    return " ".join(items) if items and str(error).startswith("Constraints violated") else first_line(error)


def _constants_as_buffers(exported: ExportedProgram) -> ExportedProgram:
    """A copy in which constants can be mutated.

    Non-strict export lifts a buffer that is reached through a plain attribute twice: as an unused buffer, and as a
    constant. PyTorch functionalizes neither a mutated constant nor two inputs that share their memory.
    """
    specs = exported.graph_signature.input_specs
    if not any(spec.kind == InputKind.CONSTANT_TENSOR for spec in specs):
        return exported
    clone = copy.copy(exported)
    clone._state_dict, clone._constants = dict(exported.state_dict), dict(exported.constants)
    placeholders = exported.graph.find_nodes(op="placeholder")
    mutated = exported.graph_signature.buffers_to_mutate.values()
    for node, spec in zip(placeholders, specs, strict=True):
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
    clone._graph_signature = dataclasses.replace(exported.graph_signature, input_specs=specs)
    return clone
