"""Exports a model, and brings it down to functional ATen ops."""

from __future__ import annotations

import copy
import dataclasses
import gc
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from vkcore.compiler.decompositions import table_for
from vkcore.errors import VkcoreError, first_line
from vkcore.registry.registry import Registry


@dataclasses.dataclass
class Traced:
    program: ExportedProgram
    positions: list[str] | None  # the names of forward's positional parameters, if known
    exact_bounds: bool  # every lower bound is the user's own, not export's guess of 2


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
        exported, positions, exact_bounds = model, None, False
    elif isinstance(model, torch.nn.Module):
        if not isinstance(args, tuple | list) and (args is not None or kwargs is None):
            raise VkcoreError("args must be a tuple of example inputs, such as (x,).")
        with _failing_as("torch.export could not trace the model"), _kept_as_it_is(model), torch.no_grad():
            exported = torch.export.export(model, tuple(args or ()), dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
        parameters = inspect.signature(model.forward).parameters.values()
        positions = [
            item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
        ]
        specs = pytree.tree_leaves(dynamic_shapes)
        exact_bounds = all(spec is None or isinstance(spec, int | torch.export.Dim) for spec in specs)
    else:
        raise VkcoreError(f"compile takes an nn.Module or an ExportedProgram, not a {type(model).__name__}.")
    with _failing_as("PyTorch could not decompose the exported program"), torch.no_grad():
        functional = _constants_as_buffers(exported).run_decompositions(dict(table_for(registry)))
    return Traced(functional, positions, exact_bounds)


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warning about its own internals
            yield
    except VkcoreError:
        raise
    except Exception as error:
        raise VkcoreError(f"{what}: {first_line(error)}") from error


@contextmanager
def _kept_as_it_is(model: torch.nn.Module) -> Iterator[None]:
    """Tracing runs forward, which may assign to the modules' attributes."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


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
