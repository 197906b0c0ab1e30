"""One of Dynamo's graphs, compiled with one module's weights."""

from __future__ import annotations

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import vkcore
from vkcore.dynamo.caches import call_with_caches
from vkcore.dynamo.interface import Interface
from vkcore.dynamo.watch import WeightWatch
from vkcore.errors import VkcoreError
from vkcore.runtime.loader import Options
from vkcore.runtime.model import Model, is_checking

MAX_RECOMPILES = 3  # after this many changes, the next to change are sent on every call instead, and then all
_FIXED_MODELS_KEPT = 8
_log = logging.getLogger(__name__)


class Settings(NamedTuple):
    device: int | str | None
    check: bool | None
    report: Callable[[Any], object] | None
    hash_weights: bool
    compiling: dict[str, Any]  # the options for `vkcore.compile`

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Settings:
        if not callable(options.get("report", print)):
            raise VkcoreError("The option report takes a function, such as print or a list's append.")
        rest = dict(options)
        device, check, report = rest.pop("device", None), rest.pop("check", None), rest.pop("report", None)
        return cls(device, check, report, bool(rest.pop("hash_weights", False)), rest)


class _Loaded(NamedTuple):
    model: Model
    is_pure: bool  # True if a call is one submission to the GPU, and changes nothing
    keeps_caches: bool


class _WithWeights(torch.nn.Module):
    """Dynamo's graph with some inputs as buffers, and with the sizes that it passes read from their tensors."""

    def __init__(self, interface: Interface, weights: list[int], passed: list[int], args: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.count = interface.module, len(args)
        self.passed, self.sizes, self.weights = passed, interface.sizes, weights
        for index in weights:
            self.register_buffer(f"input{index}", args[index].detach().cpu())

    def forward(self, *passed: Any) -> Any:
        args = dict(zip(self.passed, passed, strict=True))
        args |= {index: getattr(self, f"input{index}") for index in self.weights}
        args |= {index: args[source].shape[axis] for index, (source, axis) in self.sizes.items()}
        return self.graph(*map(args.get, range(self.count)))


class Compiled:
    """It compiles at the first call, and again when a weight changes. Equal weights have one copy on the device."""

    def __init__(self, interface: Interface, settings: Settings, weights: list[int], changes: int = 0) -> None:
        self._interface, self._settings, self._weights = interface, settings, weights
        self.changes = changes
        self._start_again(without=())

    def _start_again(self, without: Collection[int]) -> None:
        """Forget the programs. From now on the weights in `without` are passed, as other inputs are."""
        self.calls = 0
        self._general: tuple[Any, _Loaded | None] | None = None  # the sizes traced at, and the model for all sizes
        self._fixed: OrderedDict[Any, _Loaded] = OrderedDict()
        self._watch: WeightWatch | None = None
        self._weights = [index for index in self._weights if index not in without]
        self._passed = sorted(set(self._interface.needed) - set(self._weights))

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        self.calls += 1
        if (sizes := self._sizes_of(args)) in self._fixed:
            self._fixed.move_to_end(sizes)
        loaded = self._fixed.get(sizes) or (self._general and self._general[1])
        if loaded and loaded.is_pure and not self._interface.caches.among(args):
            # Looking over hundreds of weights takes a millisecond, so it is done while the GPU works.
            # The general model may refuse these sizes. A fault of any other kind comes again below.
            with contextlib.suppress(VkcoreError):
                pending = loaded.model.submit(*[args[index] for index in self._passed])
                if not self._notice_changes(args):
                    return pending.result()
        self._notice_changes(args)
        return self._run(args)

    def _sizes_of(self, args: Sequence[Any]) -> tuple[Any, ...]:
        passed = map(args.__getitem__, self._passed)
        return tuple(item.shape if isinstance(item, torch.Tensor) else repr(item) for item in passed)

    def _notice_changes(self, args: Sequence[Any]) -> bool:
        changed = self._watch.changed(args) if self._watch else []
        if changed:
            self.changes += 1
            excess = self.changes - MAX_RECOMPILES
            passed = [] if excess <= 0 else changed if excess == 1 else self._weights
            if passed:
                _log.warning("Weights keep changing, so vkcore now sends %d of them with each call.", len(passed))
            self._start_again(without=passed)
        if self._watch is None:
            self._watch = WeightWatch({index: args[index] for index in self._weights}, self._settings.hash_weights)
        return bool(changed)

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self._interface.is_dynamic and self._sizes_of(args) not in self._fixed:
            if self._general is None:
                try:
                    general = self._load(args, dynamic=True)
                except VkcoreError as error:
                    _log.warning("vkcore compiles this graph for each set of sizes that it meets, because: %s", error)
                    general = None
                self._general = self._sizes_of(args), general
            traced_at, general = self._general
            try:
                if general:
                    return self._call(general, args)
            except VkcoreError:
                # Export may have assumed more of the sizes than Dynamo did. A fault of another kind comes again below.
                if self._sizes_of(args) == traced_at:
                    raise
        if (loaded := self._fixed.get(self._sizes_of(args))) is None:
            loaded = self._load(args, dynamic=False)
            self._fixed[self._sizes_of(args)] = loaded
            if len(self._fixed) > _FIXED_MODELS_KEPT:
                self._fixed.popitem(last=False)[1].model.close()
        return self._call(loaded, args)

    def _call(self, loaded: _Loaded, args: Sequence[Any]) -> Sequence[Any]:
        passed = {index: args[index] for index in self._passed}
        if loaded.keeps_caches:
            results = call_with_caches(loaded.model, passed, self._interface.caches)
        else:
            results = loaded.model(*passed.values())
        return results[: len(self._interface.layouts)]

    def _load(self, args: Sequence[Any], dynamic: bool) -> _Loaded:
        interface, settings = self._interface, self._settings
        passed = [args[index] for index in self._passed]
        examples = tuple(item.detach().cpu().clone() if isinstance(item, torch.Tensor) else item for item in passed)
        shapes = (tuple(interface.dynamic[index] for index in self._passed),) if dynamic and passed else None
        module = _WithWeights(interface, self._weights, self._passed, args)
        program = vkcore.compile(module, examples, dynamic_shapes=shapes, **settings.compiling)
        written = {target.name for target in program.graph.updates if target.mutable}
        if kept := {index for index in self._weights if f"input{index}" in written}:
            # The module's own buffers must see the writes, so those are inputs after all.
            self._start_again(without=kept)
            self._notice_changes(args)
            return self._load(args, dynamic)
        report = program.report
        if settings.report:
            settings.report(report)
        is_pure = not program.graph.updates and not report.cpu_ops and report.partitions == 1
        options = Options(settings.device, is_checking(settings.check), shares_weights=True, owns_program=True)
        return _Loaded(Model(program, options), is_pure, bool(report.partitions) and not settings.hash_weights)
