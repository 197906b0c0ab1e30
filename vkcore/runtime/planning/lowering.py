"""Turns a partition, at one set of shapes, into dispatches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vkcore.errors import VkcoreError
from vkcore.kernel.call import Call
from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.resize import blamed_on, output_shapes
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.graph import Value, map_values
from vkcore.runtime.planning.partition import Kernel, Partition

if TYPE_CHECKING:
    from vkcore.runtime.resident import Resident


@dataclass
class Lowered:
    dispatches: list[Dispatch]
    inputs: list[Tensor]  # in the staging buffer, as the partition lists them
    outputs: list[Tensor]
    status: Tensor | None  # where the fault status comes back, if any dispatch can raise one


def lower(partition: Partition, resident: Resident, host: Mapping[Value, Any]) -> Lowered:
    """`host` holds the partition's inputs, of which only the shapes matter, and its scalars."""
    try:
        return _Lowering(partition, resident, host).run()
    except ValueError as error:
        raise VkcoreError(f"The model cannot run at these sizes: {error}.") from error


class _Lowering:
    def __init__(self, partition: Partition, resident: Resident, host: Mapping[Value, Any]) -> None:
        self.partition, self.resident, self.host = partition, resident, host
        self.dispatches: list[Dispatch] = []
        self.tensors: dict[Value, Tensor] = dict(resident.buffers)
        self.last_use: dict[Value, float] = {}
        for number, kernel in enumerate(partition.kernels):
            self.last_use |= dict.fromkeys(kernel.node.inputs, number)
        kept_buffers = [value for value in resident.buffers if value not in partition.updates]
        self.last_use |= dict.fromkeys([*partition.outputs, *partition.updates.values(), *kept_buffers], math.inf)
        self.needed_until: dict[Storage, float] = {}
        for value, tensor in resident.buffers.items():
            self.define(value, tensor)

    def call(self, **fields: Any) -> Call:
        resident = self.resident
        return Call(
            resident.features, resident.half, _dispatches=self.dispatches, _counters=resident.counters, **fields
        )

    def define(self, value: Value, tensor: Tensor) -> None:
        self.tensors[value] = tensor
        self.needed_until[tensor.storage] = max(self.needed_until.get(tensor.storage, -1), self.last_use.get(value, -1))

    def run(self) -> Lowered:
        core, partition = self.call(), self.partition
        inputs = []
        for value in partition.inputs:
            shape, dtype = ((), "int64") if value.is_scalar else (self.host[value].shape, value.dtype)
            inputs.append(Tensor.allocate(shape, dtype, "input"))
            self.define(value, core.copy(inputs[-1], core.empty(shape, dtype)))
        for number, kernel in enumerate(partition.kernels):
            with blamed_on(kernel.node, kernel.plugin):
                self.build(number, kernel)
        results = [self.tensors[value] for value in partition.outputs]
        outputs = [core.copy(x, Tensor.allocate(x.shape, x.dtype, "output")) for x in results]
        self.write_buffers(core)
        status = None
        if any(dispatch.fault for dispatch in self.dispatches):
            status = core.copy(self.resident.status, Tensor.allocate((2,), "int64", "output"))
        return Lowered(self.dispatches, inputs, outputs, status)

    def write_buffers(self, core: Call) -> None:
        moves = []
        for target, value in self.partition.updates.items():
            source, buffer = self.tensors[value], self.resident.buffers[target]
            if source.shape != buffer.shape:
                raise ValueError(f"buffer {target.name} would change its shape to {list(source.shape)}")
            if source != buffer:
                # A view of a buffer could be overwritten before, or while, it is read.
                is_at_risk = source.storage.kind == "state"
                moves.append(
                    (core.copy(source, core.empty(source.shape, source.dtype)) if is_at_risk else source, buffer)
                )
        for source, buffer in moves:
            core.copy(source, buffer, guarded=True)

    def build(self, number: int, kernel: Kernel) -> None:
        node, impl = kernel.node, kernel.impl

        def resolve(value: Value) -> Any:
            return self.host[value] if value.is_scalar else self.tensors[value]

        plain, args = [], []
        for position, arg in enumerate(node.args):
            if position in impl.packs:
                plain.append(Tensor.allocate(arg.shape, arg.dtype, "weight"))
                args.append(self.resident.weights[arg, impl.packs[position]])
            else:
                plain.append(self.tensors[arg] if kernel.is_live(position) else map_values(arg, resolve))
                args.append(plain[-1])
        storages = [self.tensors[value].storage for value in kernel.unpacked_inputs() if not value.is_scalar]

        def may_overwrite(tensor: Tensor) -> bool:
            storage = tensor.storage
            is_whole_buffer = storage.kind == "state" and tensor.extent == (0, storage.size)
            is_ours = storage.kind == "arena" or is_whole_buffer
            return is_ours and self.needed_until.get(storage, -1) <= number and storages.count(storage) <= 1

        call = self.call(
            shapes=output_shapes(node, kernel.resizer, plain),
            dtypes=[value.dtype for value in node.outputs],
            used=[value in self.last_use for value in node.outputs],
            norm=map_values(node.norm, resolve),
            epilogue=map_values(node.epilogue, resolve),
            _node=node,
            _may_overwrite=may_overwrite,
        )
        is_empty = bool(call.shapes) and all(0 in shape for shape in call.shapes)
        results = None if is_empty else impl.build(call, *args)
        if results is None:
            results = [call.output(index) for index in range(len(node.outputs))]
        results = [results] if isinstance(results, Tensor) else results
        for value, tensor, shape, used in zip(node.outputs, results, call.shapes, call.used, strict=True):
            if used:
                if (tensor.shape, tensor.dtype) != (shape, value.dtype):
                    raise ValueError(f"it returned {tensor.dtype}{list(tensor.shape)}, not {value.dtype}{list(shape)}")
                self.define(value, tensor)
