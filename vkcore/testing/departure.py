"""Finds the first op at which a compiled model departs from eager PyTorch."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import vkcore
from vkcore.errors import VkcoreError
from vkcore.hookspecs import hookimpl
from vkcore.program.arrays import to_torch
from vkcore.program.binding import bind
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Graph, Node, Value, map_values
from vkcore.program.op_names import reported_name
from vkcore.program.program import Program
from vkcore.program.signature import Tree
from vkcore.records import PHASES, Pass, PassContext
from vkcore.registry import selection
from vkcore.registry.discovery import Plugin
from vkcore.registry.registry import Registry
from vkcore.runtime.arguments import assemble
from vkcore.runtime.cpu.host import HostStep
from vkcore.testing.comparison import as_module, assert_same, tolerance_for
from vkcore.testing.staleness import require_current_shaders

_RECORDER = "first-departure"


@dataclasses.dataclass(frozen=True)
class Departure:
    """The first place where a compiled model gives a different result from eager PyTorch."""

    op: str  # The op of the compiled program. It is "" if the traced model was already wrong before any pass ran.
    plugin: str  # The plugin that runs the op, or "" for PyTorch.
    scope: str  # The path of the op's module.
    source_op: str  # The op of the traced model whose result it should equal.
    detail: str

    def __str__(self) -> str:
        if not self.op:
            return f"The model departs from eager before any pass, in export or a decomposition: {self.detail}"
        where = f"{self.op}{f' in {self.scope}' if self.scope else ''} ({self.plugin or 'PyTorch'})"
        origin = "" if self.source_op == self.op else f", standing for the result of {self.source_op}"
        return f"The first op to depart from eager is {where}{origin}: {self.detail}"


def first_departure(
    model: ExportedProgram | Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> Departure | None:
    """Compile and call the model once. Returns the first op that differs from eager, or None if the results match.

    An ExportedProgram is compiled as it is, and called with `args` or else its own example. `options` go to
    `vkcore.compile`; `tolerance` is as for `assert_same`. Every intermediate tensor is held in memory at once.
    """
    require_current_shaders()
    tolerance = tolerance_for(tolerance, options)
    if isinstance(model, ExportedProgram):
        if args is None and kwargs is None:
            if model.example_inputs is None:
                raise VkcoreError("The exported program keeps no example inputs. Pass args.")
            args, kwargs = model.example_inputs
        eager, (program, recorder) = model.module(), _compile(model, None, None, options)
    else:
        eager = as_module(model)
        program, recorder = _compile(eager, args, kwargs, options)

    def inputs() -> tuple[tuple[Any, ...], dict[str, Any]]:
        return pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(args or ()), dict(kwargs or {})))

    def call(function: Callable[..., Any]) -> Any:
        positional, named = inputs()
        with torch.no_grad():
            return function(*positional, **named)

    expected = recorder.evaluate(bind(program.signature, program.graph.inputs, *inputs())[0])
    traced = assemble(program.signature.results, map(expected, recorder.outputs))
    with warnings.catch_warnings(
        action="ignore", category=FutureWarning
    ):  # PyTorch warns about its own internals here.
        eager = copy.deepcopy(eager)
    if detail := _difference(_numbers(traced), _numbers(call(eager)), tolerance):
        return Departure("", "", "", "", detail)

    graph = program.graph
    ends = list(zip([*graph.outputs, *graph.updates.values()], recorder.ends, strict=True))
    steps = [
        (value, recorder.origins[value])
        for node in graph.nodes
        for value in node.outputs
        if value.users and value in recorder.origins and value.shape == recorder.origins[value].shape
    ]
    watched = list(dict.fromkeys(value for value, _ in steps + ends))
    with vkcore.load(_returning(program, watched), check=True) as loaded:
        actual = dict(zip(watched, call(loaded), strict=True))

    def difference(value: Value, origin: Value) -> str:
        ours, theirs = actual[value], expected(origin)
        ours = to_torch(ours) if isinstance(ours, np.ndarray) else ours
        if value.dtype != origin.dtype and not value.is_scalar:
            theirs = theirs.to(ours.dtype)  # The program stores this value as float16.
        return _difference(ours, theirs, tolerance)

    # A difference may be masked or rounded away later, so only one that leads to a wrong result counts.
    wrong = [(value, origin) for value, origin in ends if difference(value, origin)]
    causes = _ancestors([value for value, _ in wrong])
    for value, origin in steps + wrong:
        if value in causes and (detail := difference(value, origin)):
            node = value.producer or Node("an input or constant", (), ())
            source = recorder.producers.get(origin, node)
            return Departure(reported_name(node.op), node.plugin, node.scope or source.scope, source.op, detail)
    return None


class _Recorder:
    """A plugin that copies the graph before any other pass, and then follows what each value is replaced by."""

    def __init__(self, others: list[Plugin]) -> None:
        records = [record for plugin in others for record in plugin.contents.records]
        self._passes = [record.name for record in records if isinstance(record, Pass)]
        self.origins: dict[Value, Value] = {}  # For a value of the graph being compiled, the copy that it must equal.
        self.producers: dict[Value, Node] = {}

    @hookimpl
    def vk_pass(self) -> Iterator[Pass]:
        yield Pass(_RECORDER, self._record, phase=PHASES[0], before=self._passes)

    def _record(self, graph: Graph, context: PassContext) -> int:
        self._copies = {value: copy.copy(value) for value in graph.values()}
        self.origins = dict(self._copies)
        copied = self._copies.__getitem__
        self._nodes = [
            Node(node.op, map_values(node.args, copied), map_values(node.outputs, copied), scope=node.scope)
            for node in graph.nodes
        ]
        self.producers = {value: node for node in self._nodes for value in node.outputs}
        self.outputs = [self._copies[value] for value in graph.outputs]
        self.ends = self.outputs + [self._copies[value] for value in graph.updates.values()]

        def replace(old: Value, new: Value) -> None:
            if old in self.origins:
                self.origins[new] = self.origins[old]
            Graph.replace(graph, old, new)

        graph.replace = replace  # type: ignore[method-assign]
        return 0

    def evaluate(self, given: dict[Value, Any]) -> Callable[[Value], Any]:
        """Run the copy in PyTorch. Returns a look-up of each of its values, as a tensor or a number."""
        host = {
            twin: np.asarray(twin.data, NUMPY[twin.dtype]) for twin in self._copies.values() if twin.data is not None
        }
        host |= {self._copies[value]: item for value, item in given.items() if value in self._copies}
        for node in self._nodes:
            HostStep(node, Registry(())).run(host)
        return lambda value: host[value] if value.is_scalar else to_torch(host[value])


def _compile(model: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> tuple[Program, _Recorder]:
    available = list(selection.available().values())
    enabled = selection.for_compile(options.get("plugins"), options.get("disable", ())).plugins
    recorder = _Recorder(list(enabled.values()))
    options = options | {"plugins": [*enabled, _RECORDER]}
    with selection.only([*available, Plugin(_RECORDER, "0", [lambda: recorder])]):
        return vkcore.compile(model, args, kwargs, **options), recorder


def _returning(program: Program, values: list[Value]) -> Program:
    graph = copy.copy(program.graph)
    graph.outputs = values
    signature = dataclasses.replace(program.signature, results=Tree("tuple", (Tree("leaf"),) * len(values)))
    return dataclasses.replace(program, graph=graph, signature=signature)


def _ancestors(values: list[Value]) -> set[Value]:
    found, pending = set(values), list(values)
    while pending:
        node = pending.pop().producer
        new = set(node.inputs if node else ()) - found
        found |= new
        pending += new
    return found


def _numbers(result: Any) -> list[Any]:
    """The tensors and numbers in a result, whatever classes hold them."""
    if isinstance(result, Mapping):
        result = list(result.values())
    elif dataclasses.is_dataclass(result):
        result = list(vars(result).values())
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _numbers(item)]
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor | int | float)]


def _difference(ours: Any, theirs: Any, tolerance: float | None) -> str:
    try:
        assert_same(ours, theirs, tolerance)
    except AssertionError as error:
        lines = [
            line for line in str(error).splitlines() if line and "not close!" not in line and "relative" not in line
        ]
        return "; ".join(lines)
    return ""
