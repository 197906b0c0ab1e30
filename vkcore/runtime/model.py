"""A loaded program."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from vkcore.errors import VkcoreError, first_line
from vkcore.program import container
from vkcore.program.arrays import is_filled, to_torch
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Value
from vkcore.program.program import Program
from vkcore.registry import selection
from vkcore.runtime.arguments import assemble, bind, check_writable, is_torch_tensor, write_back
from vkcore.runtime.cpu.host import HostStep
from vkcore.runtime.planning.partition import Partition, choose_kernel, split

if TYPE_CHECKING:
    from vkcore.runtime.executor import Executor, Flight

_STATE_WRITTEN = " Mutable buffers were already written by then: call reset() before going on."


def load(
    program: Program | str | os.PathLike[str],
    device: int | str | None = None,
    *,
    check: bool | None = None,
    isolate: bool | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Put a Program, or a `.vkp` file, on a device: an index or part of a name.

    `check` verifies every dispatch's memory use, slowly; it defaults to `$VKCORE_CHECK`. `isolate` runs CPU ops in
    another process, where a crash does no harm; it is the default for files. `progress(done, total)` is told the bytes
    uploaded so far.
    """
    is_mapped = isinstance(program, str | os.PathLike)
    if isinstance(program, str | os.PathLike):
        program = container.read(program)
    if not isinstance(program, Program):
        raise VkcoreError(f"load takes a Program or the path of a .vkp file, not a {type(program).__name__}.")
    check = os.environ.get("VKCORE_CHECK", "0") not in ("", "0") if check is None else check
    isolate = program.is_from_file if isolate is None else isolate
    try:
        model = Model(program, device, bool(check), bool(isolate), progress)
        if is_mapped:
            model._let_go_of_file()
    except MemoryError as error:
        raise _out_of_memory(error) from error
    return model


def _out_of_memory(error: MemoryError) -> VkcoreError:
    return VkcoreError(f"The host is out of memory: {first_line(error)}. Use a smaller model or smaller inputs.")


class _Host(dict):
    """One call's values on the host. Constants and host-side buffers are found on demand."""

    def __init__(self, values: dict[Value, Any], buffers: dict[Value, np.ndarray]) -> None:
        super().__init__(values)
        self._buffers = buffers

    def __missing__(self, value: Value) -> np.ndarray:
        data = self._buffers.get(value, value.data)
        assert data is not None
        return data.astype(NUMPY[value.dtype], copy=False)


class Model:
    """Call it as you would the module. Calls from several threads take turns."""

    def __init__(self, program: Program, device: int | str | None, check: bool, isolate: bool, progress: Any) -> None:
        self._program = program
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._is_closed = False
        self._is_shaken = False  # something was interrupted, and the executor must tidy up
        self._needs_reset = False  # and that left the buffers in an unknown state
        self._executor: Executor | None = None
        self._host_buffers: dict[Value, np.ndarray] = {}
        graph, registry = program.graph, selection.for_load(program)
        nodes = graph.nodes
        steps = {node: HostStep(node, registry, isolate) for node in nodes if node.place != "gpu"}
        kernels = {}
        if len(steps) < len(nodes):
            # Imported here: a program with no GPU partition needs no Vulkan loader.
            from vkcore.runtime.vulkan.device import open_device

            opened = open_device(device)
            features = opened.physical.visible_features()
            kernels = {node: choose_kernel(node, registry, features) for node in nodes if node.place == "gpu"}
        self._stages = [
            stage if isinstance(stage, Partition) else [steps[node] for node in stage]
            for stage in split(graph, kernels)
        ]
        partitions = [stage for stage in self._stages if isinstance(stage, Partition)]
        on_gpu = {target for partition in partitions for target in partition.updates}
        self._host_updates = {target: value for target, value in graph.updates.items() if target not in on_gpu}
        self._mutated_inputs = [graph.inputs.index(target) for target in graph.updates if not target.mutable]
        self._is_stateful = any(target.mutable for target in graph.updates)
        # Only a partition's output is a fresh array; any other may alias an input or a constant.
        fresh = {value for value in graph.outputs if value.producer and value.producer.place == "gpu"}
        first = {value: number for number, value in reversed(list(enumerate(graph.outputs)))}
        self._copied = [value not in fresh or first[value] != number for number, value in enumerate(graph.outputs)]
        # Such a call reads or writes the caller's arrays at its end, and they may change once `submit` returns.
        self._cannot_queue = bool(self._host_updates) or any(
            not value.is_scalar and value not in fresh for value in graph.outputs
        )
        if partitions:
            from vkcore.runtime import checking
            from vkcore.runtime.executor import Executor
            from vkcore.runtime.resident import Resident

            resident = Resident(opened, features, program.precision == "fp16", checking.GUARD_BYTES * check)
            self._executor = Executor(resident)
            self._executor.driver = checking.Checker() if check else None
            self._finalizer = weakref.finalize(self, _release, self._executor, self._pid)
            self._finalizer.atexit = False
            try:
                resident.load(partitions, progress)
            except BaseException:
                self.close()
                raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._own_lock():
            return self._start(args, kwargs, wait=True)._results[0]

    def submit(self, /, *args: Any, **kwargs: Any) -> Pending:
        """Start a call and return without waiting for the GPU, so that the next can be queued behind it."""
        with self._own_lock():
            return self._start(args, kwargs, wait=self._cannot_queue)

    def reset(self) -> None:
        """Set the mutable buffers back to their values at compile time."""
        with self._own_lock():
            self._make_ready()
            self._is_shaken, self._needs_reset = True, self._is_stateful
            self._host_buffers.clear()
            if self._executor:
                self._executor.land_all()
                self._executor.resident.reset()
            self._is_shaken = self._needs_reset = False

    def read_buffer(self, name: str) -> np.ndarray:
        """A copy of a mutable buffer's present value, by its name in the module."""
        with self._own_lock():
            self._make_ready()
            buffers = {value.name: value for value in self._program.graph.updates if value.mutable}
            if name not in buffers:
                raise VkcoreError(f"No mutable buffer is named {name!r}. There are: {', '.join(buffers) or 'none'}.")
            if self._executor and buffers[name] in self._executor.resident.buffers:
                self._is_shaken = True
                self._executor.land_all()
                content = self._executor.resident.read(buffers[name])
                self._is_shaken = False
                return content
            return _Host({}, self._host_buffers)[buffers[name]].copy()

    @property
    def stats(self) -> dict[str, int]:
        """`recordings`: command buffers recorded so far. `device_bytes`: memory held for weights, buffers and arena."""
        executor = None if self._is_closed else self._executor
        return {
            "recordings": executor.recordings_made if executor else 0,
            "device_bytes": executor.device_bytes if executor else 0,
        }

    def close(self) -> None:
        """Free the device's memory. Closing twice is harmless."""
        if self._executor and self._pid != os.getpid():
            return
        if self._is_in_use_here():  # the interrupted call goes on with this memory, so the next use frees it
            self._is_closed = True
            return
        with self._lock:
            self._is_closed = True
            self._free()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise VkcoreError("A loaded model cannot be pickled or copied. Pass its Program or file, and load that.")

    def _own_lock(self) -> Any:
        if self._executor and self._pid != os.getpid():
            raise VkcoreError(
                "A model cannot be used after fork. Start workers with the 'spawn' method and load there."
            )
        if self._is_in_use_here():
            raise VkcoreError(
                "The model is in the middle of a call on this thread, as in a signal handler. Use it later."
            )
        return self._lock

    def _is_in_use_here(self) -> bool:
        """Asked of the lock, since Ctrl-C could leave a flag of our own set."""
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def _free(self) -> None:
        self._host_buffers.clear()
        if self._executor:
            self._finalizer()

    def _make_ready(self) -> None:
        if self._is_closed:
            self._free()
            raise VkcoreError("The model is closed. Load it again.")
        if self._executor:
            if self._executor.resident.device.is_lost:
                raise VkcoreError("The device was lost: close its models and load them again.")
            if self._is_shaken:
                self._executor.recover()
                self._is_shaken = False

    def _let_go_of_file(self) -> None:
        """Reading a mapped file that was since overwritten kills the process, so copy what is still needed."""
        graph = self._program.graph
        needed = {*graph.outputs, *graph.updates, *graph.updates.values()}
        for stage in self._stages:
            is_partition = isinstance(stage, Partition)
            needed.update(stage.inputs if is_partition else (value for step in stage for value in step.node.inputs))  # type: ignore[union-attr]
        for value in graph.values():
            if value.data is not None and is_filled(value.data):
                value.data = np.broadcast_to(np.array(value.data.flat[0]), value.data.shape)
            elif value.data is not None:
                value.data = value.data.copy() if value in needed or value.data.nbytes <= 1 << 16 else None

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any], wait: bool) -> Pending:
        self._make_ready()
        if self._needs_reset:
            raise VkcoreError("A call was interrupted, so the mutable buffers are in an unknown state. Call reset().")
        graph = self._program.graph
        values, given = bind(self._program.signature, graph.inputs, args, kwargs)
        if self._mutated_inputs:
            check_writable(graph.inputs, values, self._mutated_inputs)
        pending = Pending(self, _Host(values, self._host_buffers), given)
        # Set ahead and cleared after, so that they are right wherever Ctrl-C strikes.
        self._is_shaken, self._needs_reset = True, self._is_stateful
        try:
            for stage in self._stages:
                pending._land()
                if isinstance(stage, Partition):
                    assert self._executor
                    pending._flight = self._executor.launch(stage, pending._host)
                else:
                    for step in stage:
                        step.run(pending._host)
            if wait:
                pending._complete()
        except (VkcoreError, MemoryError) as error:
            self._needs_reset = False
            self._is_shaken = bool(self._executor and self._executor.driver)  # the checking mode may stop anywhere
            failure = _out_of_memory(error) if isinstance(error, MemoryError) else error
            if pending._wrote_state and _STATE_WRITTEN not in str(error):
                failure = VkcoreError(f"{failure}{_STATE_WRITTEN}")
            if failure is error:
                raise
            raise failure from error
        self._is_shaken = self._needs_reset = False
        return pending

    def _finish(self, host: _Host, given: list[Any]) -> Any:
        graph = self._program.graph
        is_numpy = "torch" not in sys.modules or (
            any(isinstance(item, np.ndarray | np.generic) for item in given) and not any(map(is_torch_tensor, given))
        )
        results = []
        for value, is_copied in zip(graph.outputs, self._copied, strict=True):
            result = host[value]
            if not value.is_scalar:
                result = np.array(result, order="C") if is_copied else result
                result = result if is_numpy else to_torch(result)
            results.append(result)
        if self._host_updates:
            updates = {old: np.array(host[new], NUMPY[old.dtype]) for old, new in self._host_updates.items()}
            if any(content.shape != host[target].shape for target, content in updates.items()):
                raise VkcoreError("The program changes the shape of a buffer or input, which is not supported.")
            for index in self._mutated_inputs:
                write_back(given[index], host[graph.inputs[index]], updates.pop(graph.inputs[index]))
            self._host_buffers.update(updates)
        return assemble(self._program.signature.results, iter(results))


class Pending:
    """A call that `Model.submit` started."""

    def __init__(self, model: Model, host: _Host, given: list[Any]) -> None:
        self._model, self._host, self._given = model, host, given
        self._flight: Flight | None = None
        self._wrote_state = False
        self._results: list[Any] = []

    def result(self) -> Any:
        """Wait for the call and return its results. After Ctrl-C it can be asked again."""
        model = self._model
        if not self._results:
            with model._own_lock():
                model._make_ready()
                model._is_shaken = True
                try:
                    self._complete()
                except VkcoreError:
                    model._is_shaken = False
                    raise
                model._is_shaken = False
        return self._results[0]

    def _complete(self) -> None:
        self._land()
        if not self._results:
            self._results.append(self._model._finish(self._host, self._given))

    def _land(self) -> None:
        flight, executor = self._flight, self._model._executor
        if flight and executor:
            executor.land(flight)
            if flight.error:
                is_dirty = self._wrote_state or flight.error.wrote_state
                raise VkcoreError(f"{flight.error}{_STATE_WRITTEN if is_dirty else ''}")
            self._wrote_state |= flight.plan.writes_state
            self._flight = None


def _release(executor: Executor, pid: int) -> None:
    if pid == os.getpid():
        executor.close()
