"""The copies at a partition's borders: its inputs in, and its results and buffer updates out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from vkcore.kernel.features import Features
from vkcore.kernel.standard import COPY_BYTES, StandardKernels
from vkcore.kernel.tensor import Tensor
from vkcore.program.graph import Value
from vkcore.runtime.planning.templates import Step, Template


@dataclass
class Staged:
    """The tensors in the staging buffer, which the host fills before each call and reads after it."""

    inputs: dict[Value, Tensor] = field(default_factory=dict)
    outputs: dict[Value, Tensor] = field(default_factory=dict)
    status: Tensor | None = None  # a copy of the fault status, if any dispatch can raise a fault
    # For a DeviceTensor, the staging buffer holds only its address, so that one recording serves every such tensor.
    pointers: dict[Value, Tensor] = field(default_factory=dict)
    external: dict[Value, Tensor] = field(default_factory=dict)  # the tensors that those addresses point to

    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *self.outputs.values(), *self.pointers.values(), *filter(None, [self.status])]


class Borders:
    def __init__(self, features: Features, counters: Tensor, external: Collection[Value]) -> None:
        self._kernels, self._external = StandardKernels(features, counters), external
        self.staged = Staged()

    def take_steps(self) -> list[Step]:
        """The copies that were asked for since the last time."""
        template, self._kernels._dispatches = Template([], self._kernels._dispatches), []
        return [Step(dispatch, template.own, None) for dispatch in template.dispatches]

    def enter(self, value: Value, shape: tuple[int, ...]) -> Tensor:
        """The input as an activation. Kernels may then overwrite it, and never read it over the bus."""
        kernels = self._kernels
        tensor = kernels.empty(shape, "int64" if value.is_scalar else value.dtype)
        if value in self._external:
            self._copy_by_pointer(value, tensor, is_input=True)
            return tensor
        self.staged.inputs[value] = Tensor.allocate(shape, tensor.dtype, "input")
        return kernels.copy(self.staged.inputs[value], tensor)

    def leave(self, value: Value, tensor: Tensor) -> None:
        if value in self._external:
            self._copy_by_pointer(value, self._kernels.dense(tensor), is_input=False)
        else:
            self.staged.outputs[value] = self._copy_out(tensor)

    def write_buffers(self, updates: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        kernels, moves = self._kernels, []
        for name, source in updates.items():
            if source.shape != buffers[name].shape:
                raise ValueError(f"buffer {name} would change its shape to {list(source.shape)}")
            if source != buffers[name]:
                if source.storage.kind == "state":  # another update could overwrite it before it is read
                    source = kernels.copy(source, kernels.empty(source.shape, source.dtype))
                moves.append((source, buffers[name]))
        for source, buffer in moves:
            kernels.copy(source, buffer, guarded=True)

    def report_faults(self, status: Tensor) -> None:
        self.staged.status = self._copy_out(status)

    def _copy_out(self, tensor: Tensor) -> Tensor:
        return self._kernels.copy(tensor, Tensor.allocate(tensor.shape, tensor.dtype, "output"))

    def _copy_by_pointer(self, value: Value, tensor: Tensor, is_input: bool) -> None:
        kernels, size = self._kernels, tensor.numel * tensor.itemsize
        external = self.staged.external[value] = Tensor.allocate(tensor.shape, tensor.dtype, "external")
        staged = self.staged.pointers[value] = Tensor.allocate((), "int64", "input")
        if not size:
            return
        pointer = kernels.copy(staged, kernels.empty((), "int64"))  # every thread reads it, so it must be near
        kernels.dispatch(
            COPY_BYTES,
            threads=-(-size // 16),
            reads={"x": pointer} if is_input else {"x": tensor, "y": pointer},
            writes={"y": tensor} if is_input else {},
            params={"size": size},
            constants={"X_IS_POINTER" if is_input else "Y_IS_POINTER": True},
        )
        # No push constant names the tensor behind the pointer, but the checking mode must know of it.
        dispatch = kernels._dispatches[-1]
        (dispatch.reads if is_input else dispatch.writes).append(external)
