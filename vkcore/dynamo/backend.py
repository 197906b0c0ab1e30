"""The backend for `torch.compile(module, backend="vkcore")`.

Its `options` are those of `vkcore.compile`, `device` and `check` as for `vkcore.load`, and two of its own: `report`, a
function that is given the report of each graph when it is compiled, and `hash_weights`.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from vkcore.dynamo.compiled import MAX_RECOMPILES, Compiled, Settings
from vkcore.dynamo.interface import Interface
from vkcore.dynamo.results import arranged
from vkcore.dynamo.views import keeping_aliases
from vkcore.errors import VkcoreError

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
_MAX_MODULES = 256  # that one graph is compiled for
_log = logging.getLogger(__name__)


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """All modes are the same here: vkcore always replays recorded commands, and it searches for no kernel."""
    if mode not in _MODES:
        raise VkcoreError(f"Unknown mode: {mode!r}. torch.compile has {', '.join(_MODES)}.")
    settings = Settings.of(options or {})
    pairs = zip(graph.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
    weights = [index for index, (node, item) in enumerate(pairs) if _is_weight(node, item)]
    marked = [index for index, item in enumerate(example_inputs) if _is_marked_static(item)]
    return keeping_aliases(graph, lambda part: _Runner(Interface(part, weights, marked), settings))


def _is_marked_static(item: Any) -> bool:
    return hasattr(item, "_dynamo_static_input_type")


def _is_weight(node: torch.fx.Node, item: Any) -> bool:
    """Dynamo passes a module's tensors as inputs, and marks them. Libraries mark their caches in the same way."""
    origin = getattr(getattr(node, "_dynamo_source", None), "guard_source", None)
    is_of_module = "NN_MODULE" in getattr(origin, "name", "NN_MODULE")
    return isinstance(item, torch.nn.Parameter) or (_is_marked_static(item) and is_of_module)


class _Runner:
    """Runs one of Dynamo's graphs.

    Dynamo gives all the modules of one class the same graph, as it does the blocks of a transformer. Weights are
    compiled in, so each module has programs of its own while it lives. A module is known by its largest weight.
    """

    # A module that is called this often was worth compiling. It is no global, as modules die after those at exit.
    _SETTLED_CALLS = 10

    def __init__(self, interface: Interface, settings: Settings) -> None:
        self._interface, self._settings = interface, settings
        self._modules: dict[int, tuple[weakref.ref[Any], Compiled]] = {}  # by the id of that weight
        self._for_any_weights = Compiled(interface, settings, weights=[])
        self._changes = 0  # that the next new module starts with, as it may only be the last with a new weight
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> list[Any]:
        interface = self._interface
        with self._lock:
            results = self._compiled_for(args)(args)
        results = [arranged(result, layout) for result, layout in zip(results, interface.layouts, strict=True)]
        if interface.grad_mode_after is not None:
            torch.set_grad_enabled(interface.grad_mode_after)
        return results

    def _compiled_for(self, args: Sequence[Any]) -> Compiled:
        modules, largest = self._modules, self._interface.largest_weight
        if largest is None:
            return self._for_any_weights
        if known := modules.get(key := id(args[largest])):
            return known[1]
        if self._changes > MAX_RECOMPILES or len(modules) >= _MAX_MODULES:
            if not self._for_any_weights.calls:
                _log.warning("vkcore keeps meeting new weights in one graph, and now sends them with each call.")
            return self._for_any_weights
        compiled = Compiled(self._interface, self._settings, self._interface.weights, self._changes)
        modules[key], self._changes = (weakref.ref(args[largest], lambda _: self._forget(key)), compiled), 0
        return compiled

    def _forget(self, key: int) -> None:
        _, compiled = self._modules.pop(key)
        self._changes = compiled.changes + 1 if compiled.calls < self._SETTLED_CALLS else 0
