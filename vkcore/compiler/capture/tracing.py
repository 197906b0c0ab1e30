"""Exports a model, and brings it down to functional ATen ops."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from vkcore.compiler.capture import assumptions, attributes, exported, functional, library_ops
from vkcore.compiler.capture.assigned_buffers import written_in_place
from vkcore.compiler.capture.decompositions import table_for
from vkcore.compiler.capture.explanations import SHAPES_EXAMPLE, explained, quietly, users_line
from vkcore.compiler.capture.extremes import comparing_multiples
from vkcore.compiler.capture.objects import with_opened_result
from vkcore.compiler.capture.observer import Observer
from vkcore.compiler.capture.overheads import deferred_source, without_overheads
from vkcore.compiler.capture.repeated_calls import RepeatedCalls
from vkcore.compiler.capture.stand_ins import StandIns
from vkcore.compiler.capture.wrapping import around_forward
from vkcore.errors import VkcoreError
from vkcore.registry.registry import Registry

_NAMES_SHOWN = 4
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Traced:
    program: ExportedProgram  # functional and decomposed, once `trace` has returned
    original: ExportedProgram  # as export gave it
    positions: list[str] | None = None  # the names of forward's positional parameters, if known
    exact_bounds: bool = False  # True if every lower bound is the user's own, and none is export's guess of 2
    asked: assumptions.Assumptions = dataclasses.field(default_factory=dict)  # what the Python learned about sizes
    harmless: Sequence[dict[assumptions.Question, Any]] = ()  # other answers with which it does exactly the same
    notes: list[str] = dataclasses.field(default_factory=list)  # for the report
    advice: str = ""  # a likely cure, for the refusal of a program that needs the CPU
    stored_guards: Sequence[Any] = ()
    module: torch.nn.Module | None = None
    examples: Sequence[Any] = ()  # the module's arguments, flattened


@without_overheads()
@comparing_multiples()
def trace(
    model: Any,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    registry: Registry,
    progress: Callable[[str], object] | None = None,
) -> Traced:
    """`progress` is called with the name of each stage as it begins."""
    announce = progress or (lambda _: None)
    if isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes is not None:
            raise VkcoreError(
                "An ExportedProgram has its inputs and shapes already: pass no args, kwargs or dynamic_shapes."
            )
        exported.refuse_merged_inputs(model)
        traced = Traced(model, model, stored_guards=assumptions.stored_guards(model))
    elif isinstance(model, torch.jit.ScriptModule):
        raise VkcoreError("torch.export cannot trace TorchScript. Pass the nn.Module that it was made from.")
    elif isinstance(model, torch.nn.Module):
        if not isinstance(args, tuple | list) and (args is not None or kwargs is None):
            raise VkcoreError("args must be a tuple of example inputs, such as (x,).")
        if isinstance(dynamic_shapes, bool | int | str | torch.export.Dim | type(torch.export.Dim.AUTO)):
            raise VkcoreError(
                f"dynamic_shapes at {users_line()} is {dynamic_shapes!r}, but it must say which axes of which inputs "
                f"are dynamic. {SHAPES_EXAMPLE}"
            )
        announce("tracing")
        with torch.no_grad(), written_in_place(model):
            traced = _trace_module(model, tuple(args or ()), dict(kwargs or {}), dynamic_shapes, registry)
    else:
        raise VkcoreError(f"compile takes an nn.Module or an ExportedProgram, not a {type(model).__name__}.")
    traced.asked = assumptions.of_squeezes(traced.original) | traced.asked
    announce("decomposing")
    with explained("PyTorch could not decompose the exported program"), quietly(), torch.no_grad():
        traced.program = _decompose(exported.constants_as_buffers(traced.original), registry)
    return traced


def _reuses_work() -> bool:
    return os.environ.get("VKCORE_PLAIN_TRACING", "0") in ("", "0")


def _decompose(program: ExportedProgram, registry: Registry) -> ExportedProgram:
    table = table_for(registry) | library_ops.decompositions_for(program, registry.impls)
    if _reuses_work():
        try:
            return functional.decompose(program, table)
        except Exception as error:  # PyTorch's own method either copes or gives the error to report
            _log.debug("Decomposing every call, because: %r", error)
    try:
        return program.run_decompositions(table)
    except Exception as error:
        # This is how PyTorch fails on a write to one of two inputs that overlap.
        if "expected compiled_fn" in str(error) and (names := next(exported.sharing_memory(program), None)):
            raise VkcoreError(
                f"{' and '.join(names)} share memory, and the model writes to such a tensor. "
                "Give each its own, with clone()."
            ) from error
        raise


def _trace_module(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, registry: Registry
) -> Traced:
    with explained("torch.export could not trace the model"):
        if isinstance(shapes, torch.export.ShapesCollection):  # it knows tensors by identity, which may change below
            shapes = shapes.dynamic_shapes(model, args, kwargs)
        args, kwargs = _distinct((args, kwargs), model)
    traced, changes = _export(model, args, kwargs, shapes, registry, _reuses_work())
    carried, frozen = attributes.missed_state(model, traced.original, changes)
    if carried:
        with attributes.restored(model):
            for module, name in carried:
                module.register_buffer(name, vars(module).pop(name), persistent=False)
            return _trace_module(model, args, kwargs, shapes, registry)
    parameters = inspect.signature(model.forward).parameters.values()
    traced.positions = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    specs = pytree.tree_leaves(shapes)
    traced.exact_bounds = all(spec is None or isinstance(spec, int | torch.export.Dim) for spec in specs)
    traced.module, traced.examples = model, pytree.tree_leaves((args, kwargs))
    if frozen:
        names = ", ".join(frozen[:_NAMES_SHOWN]) + (" and more" if frozen[_NAMES_SHOWN:] else "")
        traced.notes.append(
            f"forward assigns {names}. Every call starts from the present values: keep state in buffers."
        )
    return traced


def _export(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, registry: Registry, reuse: bool
) -> tuple[Traced, dict[str, Any]]:
    """Returns the trace, and the attributes that `forward` replaced."""
    repeats = RepeatedCalls() if reuse else None
    try:
        with attributes.restored(model), attributes.assignments(model) as changes, assumptions.recorded() as asked:
            observer = Observer(model, asked, _smallest_size(shapes))
            with (
                explained("torch.export could not trace the model", lambda: observer.guards),
                quietly() as complaints,
                around_forward(model, with_opened_result),
                around_forward(model, StandIns(registry).around),
                around_forward(model, observer.around),
                repeats.installed() if repeats else nullcontext(),
                deferred_source() if repeats else nullcontext(),
            ):
                program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    except VkcoreError as error:
        if not (repeats and repeats.was_involved) or error.__cause__ is None:
            raise
        _log.debug("Tracing every call, because: %r", error.__cause__)
        program = None
    if program is None or (repeats and repeats.may_have_misled(observer.names)):
        return _export(model, args, kwargs, shapes, registry, reuse=False)
    traced = Traced(program, program, asked=asked, harmless=observer.harmless)
    for name in re.findall(r"dimension (.+?) 0/1 specialized", "\n".join(complaints)):
        traced.notes.append(f"{name} is 0 or 1 in the example, so it is fixed. To keep it dynamic, make it at least 2.")
    if observer.training_call:
        traced.advice = (
            f"The model calls {observer.training_call} as in training. If that is not meant, call the model's eval() "
            "before compiling."
        )
        traced.notes.append(traced.advice)
    return traced, changes


def _smallest_size(shapes: Any) -> int:
    """No dynamic size can be below this."""
    dims = [spec for spec in pytree.tree_leaves(shapes) if spec is not None and not isinstance(spec, int)]
    return min((getattr(getattr(dim, "root", dim), "min", None) or 0 for dim in dims), default=0)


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
