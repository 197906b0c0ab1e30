"""A loaded program."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError, out_of_memory
from vkcore.program import container
from vkcore.program.contents import DEFAULT_METHOD
from vkcore.program.program import Program
from vkcore.runtime.arguments import as_array, check_device, fit_buffer
from vkcore.runtime.loader import Options, open_session
from vkcore.runtime.memory.device_tensor import DeviceTensor
from vkcore.runtime.method import Method, Pending
from vkcore.runtime.progress import Progress


def load(
    program: Program | str | os.PathLike[str],
    device: int | str | None = None,
    *,
    check: bool | None = None,
    isolate: bool | None = None,
    progress: Progress | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Model:
    """Put a Program, or a `.vkp` file, on a device: an index or part of a name.

    `check` verifies every dispatch's memory use, slowly; it defaults to `$VKCORE_CHECK`. `isolate` runs CPU ops in
    another process, where a crash does no harm; it is the default for files. `progress(done, total)` is told the bytes
    uploaded so far. `sizes` sets, by name, the Dims that `compile` was given in `dynamic_buffers`.
    """
    is_mapped = isinstance(program, str | os.PathLike)
    if isinstance(program, str | os.PathLike):
        program = container.read(program)
    if not isinstance(program, Program):
        raise VkcoreError(f"load takes a Program or the path of a .vkp file, not a {type(program).__name__}.")
    isolate = program.is_from_file if isolate is None else bool(isolate)
    sizes = {} if sizes is None else sizes
    return Model(program, Options(device, is_checking(check), isolate, progress, sizes, owns_program=is_mapped))


def is_checking(check: bool | None) -> bool:
    return os.environ.get("VKCORE_CHECK", "0") not in ("", "0") if check is None else bool(check)


class Model:
    """Call it as you would the module. Calls from several threads take turns."""

    def __init__(self, program: Program, options: Options) -> None:
        try:
            self._session, self._methods = open_session(program, options)
        except MemoryError as error:
            raise out_of_memory(error) from error
        self._metadata = dict(program.metadata)
        self._default = self._methods.get(DEFAULT_METHOD if program.other_methods else program.name)

    @property
    def methods(self) -> Mapping[str, Method]:
        """Each compiled method by name. It can be called, and has `submit`, `on_device` and `prepare`."""
        return _Methods(self._methods)

    @property
    def metadata(self) -> Mapping[str, str]:
        """What `compile` was given as `metadata`."""
        return MappingProxyType(self._metadata)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward()(*args, **kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> Pending:
        """Start a call and return without waiting for the GPU, so that the next can be queued behind it."""
        return self._forward().submit(*args, **kwargs)

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model, and leave the tensors among its results on the GPU, as DeviceTensors."""
        return self._forward().on_device(*args, **kwargs)

    def prepare(self, calls: Iterable[Sequence[Any] | dict[str, Any]], progress: Progress | None = None) -> None:
        """Do now the slow work of a first call at each of these arguments' shapes. See `Method.prepare`."""
        self._forward().prepare(calls, progress)

    def to_device(self, tensor: Any) -> DeviceTensor:
        """A copy of a torch tensor or NumPy array on this model's device."""
        from vkcore.runtime.memory.heap import upload

        session = self._session
        with session.lock():
            session.make_ready()
            return upload(session.device, as_array(tensor.numpy() if isinstance(tensor, DeviceTensor) else tensor))

    def reset(self) -> None:
        """Set the mutable buffers back to their values at compile time."""
        session = self._session
        with session.lock(), session.idle():
            session.needs_reset = bool(session.state.values)
            session.state.written.clear()
            if session.executor:
                session.executor.workspace.reset()
            session.needs_reset = False

    def read_buffer(self, name: str) -> np.ndarray:
        """A copy of a mutable buffer's present value, by its name in the module."""
        session, state = self._session, self._session.state
        with session.lock():
            session.make_ready()
            state.find(name)
            if not (session.executor and name in state.tensors):
                return state.on_host(name).copy()
            with session.idle():
                return session.executor.workspace.read(state.tensors[name])

    def write_buffer(self, name: str, value: Any, *, row: int | None = None) -> None:
        """Set a mutable buffer, or only `buffer[row]`, to a tensor, array or DeviceTensor of its shape and dtype."""
        session, state = self._session, self._session.state
        with session.lock():
            session.make_ready()
            if isinstance(value, DeviceTensor):
                check_device(value, session.device, name)
            dtype, shape = state.find(name).dtype, state.shapes[name]
            if row is None:
                content = fit_buffer(value, name, dtype, shape)
            else:
                row = state.check_row(name, row)
                content = fit_buffer(value, f"{name}[{row}]", dtype, shape[1:])
            if not (session.executor and name in state.tensors):
                state.write_on_host(name, content.numpy() if isinstance(content, DeviceTensor) else content, row)
                return
            target = state.tensors[name] if row is None else state.tensors[name].narrow(0, row, 1)
            with session.idle():
                needed_reset, session.needs_reset = session.needs_reset, True
                source = content._memory if isinstance(content, DeviceTensor) else content
                session.executor.workspace.write(target, source)
                session.needs_reset = needed_reset

    @property
    def stats(self) -> dict[str, int]:
        """`recordings`: command buffers recorded so far. `device_bytes`: memory held for weights, buffers and arena."""
        executor = None if self._session.is_closed else self._session.executor
        return {
            "recordings": executor.recordings_made if executor else 0,
            "device_bytes": executor.workspace.device_bytes if executor else 0,
        }

    def close(self) -> None:
        """Free the device's memory. Closing twice is harmless."""
        self._session.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise VkcoreError("A loaded model cannot be pickled or copied. Pass its Program or file, and load that.")

    def _forward(self) -> Method:
        if self._default is None:
            names = ", ".join(self._methods)
            raise VkcoreError(f"The model has several methods and no forward. Call model.methods[NAME], of: {names}.")
        return self._default


class _NoSuchMethod(VkcoreError, KeyError):
    __str__ = VkcoreError.__str__  # a KeyError would put the message in quotes


class _Methods(dict[str, Method]):
    def __missing__(self, name: str) -> Method:
        raise _NoSuchMethod(f"The model has no method {name!r}. It has: {', '.join(self)}.")
