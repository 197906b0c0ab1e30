"""The backend for `torch.compile(module, backend="vkcore")`.

Its `options` are those of `vkcore.compile`, `device` and `check` as for `vkcore.load`, and two of its own: `report`, a
function that is given the report of each graph when it is compiled, and `hash_weights`.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

import vkcore
from vkcore.dynamo.results import arranged, layout_of
from vkcore.dynamo.views import example_of, keeping_aliases
from vkcore.dynamo.watch import WeightWatch
from vkcore.errors import VkcoreError
from vkcore.runtime.loader import Options
from vkcore.runtime.model import Model, is_checking

_MAX_RECOMPILES = 3  # after this many changes of the weights, they are sent on every call instead
_FIXED_MODELS_KEPT = 8
_OWN_OPTIONS = ("device", "check", "report", "hash_weights")


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **rest: Any
) -> Callable[..., Any]:
    if rest:
        raise VkcoreError(f"The vkcore backend takes options=, not {', '.join(rest)}=.")
    if not callable((options or {}).get("report", print)):
        raise VkcoreError("The option report takes a function, such as print or a list's append.")
    weights = [index for index, item in enumerate(example_inputs) if _is_weight(item)]
    return keeping_aliases(graph, lambda part: _Runner(part, weights, options or {}))


def _is_weight(item: Any) -> bool:
    """Dynamo passes a module's parameters and buffers as inputs, and marks them."""
    return isinstance(item, torch.nn.Parameter) or hasattr(item, "_dynamo_static_input_type")


class _WithWeights(torch.nn.Module):
    """Dynamo's graph with some inputs as buffers, and with the sizes that it passes read from their tensors."""

    def __init__(self, runner: _Runner, args: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.count = runner.graph, len(args)
        self.passed, self.sizes, self.weights = runner.passed, runner.sizes, runner.weights
        for index in self.weights:
            self.register_buffer(f"input{index}", args[index].detach().cpu())

    def forward(self, *passed: Any) -> Any:
        args = dict(zip(self.passed, passed, strict=True))
        args |= {index: getattr(self, f"input{index}") for index in self.weights}
        args |= {index: args[source].shape[axis] for index, (source, axis) in self.sizes.items()}
        return self.graph(*map(args.get, range(self.count)))


class _Runner:
    """Runs one of Dynamo's graphs, compiled at its first call.

    Weights are compiled in, and all graphs share one copy of them on the device. A change to one compiles it again.
    """

    def __init__(self, graph: torch.fx.GraphModule, weights: Collection[int], options: Mapping[str, Any]) -> None:
        self.graph = graph
        self._own_options = {name: options.get(name) for name in _OWN_OPTIONS}
        self._options = {name: item for name, item in options.items() if name not in _OWN_OPTIONS}
        placeholders = graph.graph.find_nodes(op="placeholder")
        examples = [example_of(node) for node in placeholders]
        self._dynamic = [_dynamic_spec(item) for item in examples]
        axes = {
            size.node.expr: (index, axis)
            for index, item in enumerate(examples)
            for axis, size in enumerate(item.shape if isinstance(item, torch.Tensor) else ())
            if isinstance(size, torch.SymInt)
        }
        self.sizes = {
            index: axes[item.node.expr]
            for index, item in enumerate(examples)
            if isinstance(item, torch.SymInt) and item.node.expr in axes
        }
        needed = {index for index, node in enumerate(placeholders) if node.users}
        self._needed = sorted((needed | {index for index, _ in self.sizes.values()}) - self.sizes.keys())
        self._choose_weights([index for index in weights if index in needed and not self._dynamic[index]])
        self._layouts = [layout_of(example_of(item)) for item in graph.graph.output_node().args[0]]
        switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._grad_mode_after = switches[-1].args[0] if switches else None
        self._lock = threading.Lock()
        self._changes = 0

    def _choose_weights(self, weights: list[int]) -> None:
        self.weights = weights
        self._watch: WeightWatch | None = None
        self.passed = [index for index in self._needed if index not in weights]
        self._general: tuple[Any, Model | None] | None = (
            None  # the sizes that it was traced at, and the model for all sizes
        )
        self._fixed: OrderedDict[Any, Model] = OrderedDict()

    def __call__(self, *args: Any) -> list[Any]:
        with self._lock:
            self._notice_changes(args)
            results = self._run(args)
        results = [arranged(result, layout) for result, layout in zip(results, self._layouts, strict=True)]
        if self._grad_mode_after is not None:
            torch.set_grad_enabled(self._grad_mode_after)
        return results

    def _notice_changes(self, args: Sequence[Any]) -> None:
        if self._watch and self._watch.have_changed([args[index] for index in self.weights]):
            self._changes += 1
            self._choose_weights(self.weights if self._changes <= _MAX_RECOMPILES else [])
        if self._watch is None:
            self._watch = WeightWatch([args[index] for index in self.weights], bool(self._own_options["hash_weights"]))

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        sizes = tuple(item.shape if isinstance(item, torch.Tensor) else repr(item) for item in args)
        if any(self._dynamic) and sizes not in self._fixed:
            if self._general is None:
                try:
                    self._general = sizes, self._load(args, dynamic=True)
                except VkcoreError:
                    self._general = sizes, None
            traced_at, model = self._general
            try:
                if model:
                    return model(*(args[index] for index in self.passed))
            except VkcoreError:
                # Export may have assumed more of the sizes than Dynamo did. A fault of another kind comes again below.
                if sizes == traced_at:
                    raise
        if sizes not in self._fixed:
            model = self._load(args, dynamic=False)
            self._fixed[sizes] = model
            if len(self._fixed) > _FIXED_MODELS_KEPT:
                self._fixed.popitem(last=False)[1].close()
        self._fixed.move_to_end(sizes)
        return self._fixed[sizes](*(args[index] for index in self.passed))

    def _load(self, args: Sequence[Any], dynamic: bool) -> Model:
        passed = [args[index] for index in self.passed]
        examples = tuple(item.detach().cpu().clone() if isinstance(item, torch.Tensor) else item for item in passed)
        shapes = (tuple(self._dynamic[index] for index in self.passed),) if dynamic and passed else None
        program = vkcore.compile(_WithWeights(self, args), examples, dynamic_shapes=shapes, **self._options)
        written = {target.name for target in program.graph.updates if target.mutable}
        if kept := {index for index in self.weights if f"input{index}" in written}:
            # The module's own buffers must see the writes, so those are inputs after all.
            self._choose_weights([index for index in self.weights if index not in kept])
            self._notice_changes(args)
            return self._load(args, dynamic)
        own = self._own_options
        if own["report"]:
            own["report"](program.report)
        return Model(program, Options(own["device"], is_checking(own["check"]), shares_weights=True, owns_program=True))


def _dynamic_spec(example: Any) -> Any:
    auto = torch.export.Dim.AUTO
    if isinstance(example, torch.Tensor):
        return {axis: auto for axis, size in enumerate(example.shape) if isinstance(size, torch.SymInt)} or None
    return auto if isinstance(example, torch.SymInt) else None
