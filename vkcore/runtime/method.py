"""One method of a loaded model: takes a call's arguments through its stages, and builds the results."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from vkcore.errors import VkcoreError, out_of_memory
from vkcore.program.arrays import to_torch
from vkcore.program.binding import bind, is_torch_tensor
from vkcore.program.contents import CompiledMethod
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Value
from vkcore.program.report import is_cpu_op
from vkcore.runtime.arguments import assemble, check_device, check_writable, write_back
from vkcore.runtime.cpu.host import HostStep
from vkcore.runtime.fault import Fault
from vkcore.runtime.memory.device_tensor import DeviceTensor
from vkcore.runtime.memory.state import State
from vkcore.runtime.planning.lowering import Lowering
from vkcore.runtime.progress import Progress
from vkcore.runtime.session import Session

if TYPE_CHECKING:
    from vkcore.runtime.executor import Submission

Stage = Lowering | list[HostStep]
_STATE_WRITTEN = " Mutable buffers were already written by then: call reset() before going on."
_NONE: frozenset[Value] = frozenset()


class _Host(dict[Value, Any]):
    """One call's values outside the partitions. Constants, and buffers that live on the host, are found on demand."""

    def __init__(self, values: dict[Value, Any], state: State) -> None:
        super().__init__(values)
        self._state = state

    def __missing__(self, value: Value) -> np.ndarray:
        if value.mutable:
            return self._state.on_host(value.name)
        assert value.data is not None
        return value.data.astype(NUMPY[value.dtype], copy=False)


class Method:
    """Call it as you would the module's method. Calls to one model from several threads take turns."""

    def __init__(self, session: Session, compiled: CompiledMethod, stages: list[Stage]) -> None:
        self._session, self._stages = session, stages
        _, self._graph, self._signature = compiled
        graph, partitions = self._graph, [stage.partition for stage in stages if isinstance(stage, Lowering)]
        on_gpu = {target for partition in partitions for target in partition.updates}
        self._host_updates = {target: value for target, value in graph.updates.items() if target not in on_gpu}
        self._mutated_inputs = [graph.inputs.index(target) for target in graph.updates if not target.mutable]
        self._writes_state = any(target.mutable for target in graph.updates)
        # Only a partition's output is a new array. Any other result may be an input or a constant, and is copied.
        fresh = {value for partition in partitions for value in partition.outputs}
        first = {value: number for number, value in reversed(list(enumerate(graph.outputs)))}
        self._copied = [value not in fresh or first[value] != number for number, value in enumerate(graph.outputs)]
        # Such a call reads or writes the caller's arrays at its end, and they may change once `submit` returns.
        self._cannot_queue = bool(self._host_updates) or any(
            not value.is_scalar and value not in fresh for value in graph.outputs
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._session.lock():
            return self._start(args, kwargs, wait=True)._results[0]

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it, and leave the tensors among its results on the GPU, as DeviceTensors that belong to the caller."""
        with self._session.lock():
            return self._start(args, kwargs, wait=True, on_device=True)._results[0]

    def submit(self, /, *args: Any, **kwargs: Any) -> Pending:
        """Start a call and return without waiting for the GPU, so that the next can be queued behind it."""
        with self._session.lock():
            return self._start(args, kwargs, wait=self._cannot_queue)

    def prepare(self, calls: Iterable[Sequence[Any] | dict[str, Any]], progress: Progress | None = None) -> None:
        """Do now the slow work of a first call at each of these arguments' shapes, without running the model.

        Each of `calls` is a tuple of positional arguments or a dict of named ones. `progress(done, total)` is told
        how many pipelines have been created. Only the first partition can be prepared, if no CPU op comes before it.
        """
        session = self._session
        before = list(takewhile(lambda stage: isinstance(stage, list), self._stages))
        steps = [step for stage in before if isinstance(stage, list) for step in stage]
        with session.lock():
            session.make_ready()
            started = [self._bind_one_of_many(call) for call in calls]
            first = next((stage for stage in self._stages if isinstance(stage, Lowering)), None)
            if not (session.executor and first) or any(is_cpu_op(step.node) for step in steps):
                return
            for pending in started:
                pending._run_on_host(steps)
            with session.idle():
                session.executor.prepare([(first, one._host, one._external(first)) for one in started], progress)

    def _bind_one_of_many(self, call: Any) -> Pending:
        if not isinstance(call, tuple | list | dict):
            raise VkcoreError(f"prepare takes a list of calls, each a tuple or a dict, not a {type(call).__name__}.")
        return self._bind((), call) if isinstance(call, dict) else self._bind(tuple(call), {})

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_device: bool = False) -> Pending:
        session, graph = self._session, self._graph
        values, given = bind(self._signature, graph.inputs, args, kwargs, session.sizes, (DeviceTensor,))
        pending = Pending(self, _Host(values, session.state), given, on_device)
        if DeviceTensor in map(type, given):
            pending._has_device_tensors = True
            for value, item in zip(graph.inputs, given, strict=True):
                if isinstance(item, DeviceTensor):
                    check_device(item, session.device, value.name)
            written = [graph.inputs[at] for at in self._mutated_inputs if isinstance(given[at], DeviceTensor)]
            pending._staying |= {graph.updates[target] for target in written}
        if self._mutated_inputs:
            check_writable(graph.inputs, values, self._mutated_inputs)
        return pending

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any], wait: bool, on_device: bool = False) -> Pending:
        session = self._session
        session.make_ready()
        if session.needs_reset:
            raise VkcoreError("A call was interrupted, so the mutable buffers are in an unknown state. Call reset().")
        pending, executor = self._bind(args, kwargs, on_device), session.executor
        session.needs_recovery, session.needs_reset = True, self._writes_state
        try:
            for stage in self._stages:
                pending._collect()
                if isinstance(stage, list):
                    pending._run_on_host(stage)
                else:
                    assert executor
                    pending._submission = executor.submit(stage, pending._host, pending._external(stage), wait)
            if wait:
                pending._complete()
        except (VkcoreError, MemoryError) as error:
            session.needs_reset = False
            session.needs_recovery = bool(executor and executor.runner)  # the checking mode may stop anywhere
            if isinstance(error, Fault):  # the device ran only a part of a partition
                session.needs_recovery = True
                pending._wrote_state |= error.wrote_state
            failure = out_of_memory(error) if isinstance(error, MemoryError) else error
            if pending._wrote_state and _STATE_WRITTEN not in str(error):
                failure = VkcoreError(f"{failure}{_STATE_WRITTEN}")
            if failure is error:
                raise
            raise failure from error
        session.needs_recovery = session.needs_reset = False
        return pending

    def _finish(self, host: _Host, given: list[Any], on_device: bool) -> Any:
        is_numpy = "torch" not in sys.modules or (
            any(isinstance(item, np.ndarray | np.generic) for item in given) and not any(map(is_torch_tensor, given))
        )
        results = []
        for value, is_copied in zip(self._graph.outputs, self._copied, strict=True):
            result = host[value]
            if value.is_scalar:
                results.append(result)
            elif on_device:
                results.append(self._on_device(result))
            else:
                result = np.array(_on_host(result), order="C") if is_copied else _on_host(result)
                results.append(result if is_numpy else to_torch(result))
        if self._host_updates:
            self._apply_updates(host, given)
        return assemble(self._signature.results, iter(results))

    def _apply_updates(self, host: _Host, given: list[Any]) -> None:
        """Write the mutated inputs and the buffers on the host. All is read first, as one may be another's source."""
        owners = {self._graph.inputs[index]: given[index] for index in self._mutated_inputs}
        updates = {
            old: self._on_device(host[new])
            if isinstance(owners.get(old), DeviceTensor)
            else np.array(_on_host(host[new]), NUMPY[old.dtype])
            for old, new in self._host_updates.items()
        }
        if any((new.shape, new.dtype) != (host[old].shape, host[old].dtype) for old, new in updates.items()):
            raise VkcoreError("The program changes the shape of a buffer or input, which is not supported.")
        for old, new in updates.items():
            if isinstance(new, DeviceTensor):
                owners[old]._memory = new._memory
            elif old in owners:
                write_back(owners[old], host[old], new)
            else:
                self._session.state.written[old.name] = new

    def _on_device(self, item: np.ndarray | DeviceTensor) -> DeviceTensor:
        """A new DeviceTensor. It may share another's memory, since that is never written again."""
        if isinstance(item, DeviceTensor):
            return DeviceTensor(item._memory, item.shape, item._dtype)
        from vkcore.runtime.memory.heap import upload

        return upload(self._session.device, item)


def _on_host(item: Any) -> Any:
    return item.numpy() if isinstance(item, DeviceTensor) else item


class Pending:
    """A call that `submit` started."""

    def __init__(self, method: Method, host: _Host, given: list[Any], on_device: bool) -> None:
        self._method, self._host, self._given, self._on_device = method, host, given, on_device
        self._has_device_tensors = on_device
        self._staying = frozenset(method._graph.outputs) if on_device else _NONE  # the results to leave on the GPU
        self._submission: Submission | None = None
        self._wrote_state = False
        self._results: list[Any] = []  # empty until the call is complete

    def result(self) -> Any:
        """Wait for the call and return its results. After Ctrl-C it can be asked again."""
        session = self._method._session
        if not self._results:
            with session.lock():
                session.make_ready()
                session.needs_recovery = True
                try:
                    self._complete()
                except VkcoreError:
                    session.needs_recovery = False
                    raise
                session.needs_recovery = False
        return self._results[0]

    def _external(self, stage: Lowering) -> frozenset[Value]:
        """The partition's inputs and outputs that are DeviceTensors in this call."""
        if not self._has_device_tensors:
            return _NONE
        inputs = [value for value in stage.partition.inputs if isinstance(self._host.get(value), DeviceTensor)]
        return self._staying.intersection(stage.partition.outputs).union(inputs)

    def _run_on_host(self, steps: list[HostStep]) -> None:
        host = self._host
        for step in steps:
            if self._has_device_tensors:
                host.update({value: _on_host(host[value]) for value in step.node.inputs if value in host})
            step.run(host)

    def _complete(self) -> None:
        self._collect()
        if not self._results:
            self._results.append(self._method._finish(self._host, self._given, self._on_device))

    def _collect(self) -> None:
        submission, executor = self._submission, self._method._session.executor
        if submission and executor:
            executor.collect(submission)
            if submission.error:
                is_dirty = self._wrote_state or submission.error.wrote_state
                raise VkcoreError(f"{submission.error}{_STATE_WRITTEN if is_dirty else ''}")
            self._wrote_state |= submission.plan.writes_state
            self._submission = None
