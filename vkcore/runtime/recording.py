"""A plan with real addresses, recorded as command buffers that every later call at those shapes submits again."""

from __future__ import annotations

import struct
from collections.abc import Mapping

import numpy as np

from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.dtypes import NUMPY
from vkcore.runtime.pieces import Span, cut
from vkcore.runtime.planning.plan import Plan
from vkcore.runtime.planning.templates import DispatchTemplate
from vkcore.runtime.vulkan.commands import Commands
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.memory import Buffer
from vkcore.runtime.vulkan.pipelines import Pipeline, Variant
from vkcore.runtime.vulkan.pool import Pool, Range


def variants_of(plan: Plan, device: Device) -> dict[DispatchTemplate, Variant]:
    """The pipeline that each of the plan's templates needs on this device."""
    variants = {}
    for template in dict.fromkeys([step.template for step in plan.steps]):
        shader, constants = template.dispatch.shader, template.dispatch.constants
        if device.physical.packing_rounds and (switch := shader.interface.constants.get("VK_PACKING_ROUNDS")):
            constants += ((switch[0], switch[1].pack(True)),)
        variants[template] = Variant(shader.code, constants)
    return variants


class Recording:
    """`addresses` has every storage of the plan. `blocks` has the buffers that each kind of storage is placed in."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        addresses: Mapping[Storage, int],
        status: Storage,
        blocks: Mapping[str, list[Buffer]],
        tables: Pool,
    ) -> None:
        self._plan, self._device, self._pool = plan, device, tables
        self._tables: Range | None = None
        self.pieces = cut([step.dispatch for step in plan.steps], device.physical.features)
        self.commands: list[Commands] = []  # one for each piece
        self.barriers_before: list[int] = []  # for each step, the number of barriers that were recorded ahead of it

        def shown(tensor: Tensor) -> np.ndarray:
            block, offset = plan.placements[tensor.storage.kind].places[tensor.storage]
            return np.ndarray(tensor.shape, NUMPY[tensor.dtype], blocks[tensor.storage.kind][block].array, offset)

        staged = plan.staged
        self.inputs, self.outputs, self.pointers = (
            [(value, shown(tensor)) for value, tensor in tensors.items()]
            for tensors in (staged.inputs, staged.outputs, staged.pointers)
        )
        self.downloads = blocks["output"]
        self.status = shown(staged.status) if staged.status else None
        variants = variants_of(plan, device)
        pipelines = device.pipelines.prepare(variants.values())
        self._pipelines: dict[DispatchTemplate, Pipeline] = {key: pipelines[item] for key, item in variants.items()}
        try:
            self._pushes = self._push_constants(addresses, addresses[status])
            self._record_pieces()
        except BaseException:
            self.close()
            raise

    def _record_pieces(self) -> None:
        depths = [depth for depth, level in enumerate(self._plan.levels) for _ in level]
        earlier = 0  # the barriers of the pieces before this one, with those that end them
        for piece in self.pieces:
            self.commands.append(commands := Commands(self._device))
            for span in piece:
                if span is not piece[0] and not span.first and depths[span.step] != depths[span.step - 1]:
                    commands.barrier()
                self.record(commands, span)
                if not span.first:
                    self.barriers_before.append(earlier + commands.barriers)
            commands.end()
            earlier += commands.barriers + 1

    def record(self, commands: Commands, span: Span) -> None:
        """Add those workgroups of the plan to any command buffer."""
        number, start, groups = span
        pipeline, push = self._pipelines[self._plan.steps[number].template], self._pushes[number]
        limit, end = self._device.physical.max_groups, start + groups
        if groups <= limit and not start:
            commands.dispatch(pipeline, push, groups)
            return
        for first in range(start, end, limit):  # the header's second field is the number of the first workgroup
            commands.dispatch(pipeline, push[:8] + struct.pack("<I", first) + push[12:], min(limit, end - first))

    def close(self) -> None:
        for commands in self.commands:
            commands.close()
        tables, self._tables = self._tables, None
        if tables:
            self._pool.give_back(tables)

    def _push_constants(self, addresses: Mapping[Storage, int], status: int) -> list[bytes]:
        """Each step's push constants. The tables that they point to are written on the way."""
        rows: list[list[int]] = []
        tables: dict[bytes, list[tuple[list[int], int]]] = {}  # each distinct table, and where its address goes
        for number, (template, storages, _) in enumerate(self._plan.steps):
            rows.append(row := [status, 0, number, *template.push])
            for position, at, offset in template.addresses:
                row[3 + position] = addresses[storages[at]] + offset
            for position, table in template.tables:
                if not isinstance(table, bytes):
                    table = struct.pack(f"<{len(table)}Q", *[addresses[storages[at]] + skip for at, skip in table])
                tables.setdefault(table, []).append((row, 3 + position))
            if template.dispatch.numbers:
                tables.setdefault(struct.pack("<Q", status) + template.dispatch.numbers, []).append((row, 0))
        if tables:
            padded = [table + bytes(-len(table) % 16) for table in tables]
            content = np.frombuffer(b"".join(padded), np.uint8)
            self._tables = self._pool.take(len(content) + 1)
            block, start, _ = self._tables
            block.array[start : start + len(content)] = content
            for table, readers in zip(padded, tables.values(), strict=True):
                for row, position in readers:
                    row[position] = block.address + start
                start += len(table)
        steps = zip(self._plan.steps, rows, strict=True)
        return [step.template.dispatch.shader.interface.layout.pack(*row) for step, row in steps]
