"""The checking mode: finds races and overruns, which no driver or validation layer sees on addressed memory."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

import numpy as np
import xxhash

from vkcore.errors import VkcoreError
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.arrays import CHUNK_BYTES
from vkcore.program.report import describe
from vkcore.runtime.memory import blocks
from vkcore.runtime.memory.blocks import GUARD_BYTES
from vkcore.runtime.planning.plan import Plan
from vkcore.runtime.planning.templates import Step
from vkcore.runtime.recording import Recording
from vkcore.runtime.vulkan.commands import Commands
from vkcore.runtime.vulkan.memory import Buffer, aligned
from vkcore.runtime.workspace import Slot, Workspace

SMALL_BYTES = 1 << 19  # a model of at most this size has all its memory compared after every dispatch
Span = tuple[Buffer, int, int]  # start and end


class Checker:
    """Runs a plan one dispatch at a time, beside a host copy of what memory should hold.

    In a large model only the surroundings of a dispatch's results are compared at once. The rest is compared when the
    call ends, and the weights after a plan's calls 1, 2, 4, 8 and so on.
    """

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[Plan, int] = weakref.WeakKeyDictionary()
        self._weights: bytes | None = None

    def __call__(self, workspace: Workspace, plan: Plan, recording: Recording, slot: Slot) -> None:
        run = _Run(workspace, plan, slot)
        calls = self._calls[plan] = self._calls.get(plan, 0) + 1
        run.check_barriers(recording)
        if not run.is_small and self._weights is None:
            self._weights = run.digest_weights()
        run.execute(recording)
        if not run.is_small and calls.bit_count() == 1 and run.digest_weights() != self._weights:
            raise VkcoreError("Overrun: a shader wrote into the weights. Run the model's ops one by one to find it.")


class _Access(NamedTuple):
    start: int
    end: int
    mode: str  # "read", "write", or "raise" for the atomic that reports a fault
    number: int  # of the step


class _Run:
    def __init__(self, workspace: Workspace, plan: Plan, slot: Slot) -> None:
        self.workspace, self.plan, self.slot = workspace, plan, slot
        used = {
            kind: [(block, 0, size) for block, size in zip(slot.blocks[kind], placement.sizes, strict=False)]
            for kind, placement in plan.placements.items()
        }
        self.arena: list[Span] = used["arena"]
        staging = used["input"] + used["output"]
        changing, weights = ([(b, 0, b.size) for b in own.buffers] for own in (workspace.blocks, workspace.weights))
        self.watched = [*self.arena, *staging, *changing, *dict.fromkeys(map(self.around, slot.external))]
        self.is_small = sum(end - start for _, start, end in self.watched + weights) <= SMALL_BYTES
        if self.is_small:
            self.watched += weights
        # Pages that are never touched cost nothing.
        self.expected = {buffer: np.empty(buffer.size, np.uint8) for buffer, _, _ in self.watched}

    def locate(self, storage: Storage) -> tuple[Buffer, int]:
        return self.workspace.locate(self.plan, self.slot, storage)

    def around(self, storage: Storage) -> Span:
        buffer, offset = self.locate(storage)
        return buffer, offset - GUARD_BYTES, offset + aligned(storage.size) + GUARD_BYTES

    def read(self, spans: list[Span]) -> list[np.ndarray]:
        """The bytes of each span. Memory that the host can reach is shown as it is, not copied."""
        found = [b.array[start:end] if len(b.array) else np.empty(end - start, np.uint8) for b, start, end in spans]
        self.workspace.transfer.download(
            (b, start, array) for (b, start, _), array in zip(spans, found, strict=True) if not len(b.array)
        )
        return found

    def digest_weights(self) -> bytes:
        digest = xxhash.xxh3_128()
        for buffer in self.workspace.weights.buffers:
            for start in range(0, buffer.size, CHUNK_BYTES):
                digest.update(self.read([(buffer, start, min(start + CHUNK_BYTES, buffer.size))])[0].data)
        return digest.digest()

    def poison(self, spans: list[Span]) -> None:
        for buffer, start, end in spans:
            self.workspace.transfer.fill(buffer, start, end - start, blocks.POISON)
            self.expected[buffer][start:end] = blocks.POISON & 0xFF
        self.workspace.transfer.flush()

    def execute(self, recording: Recording) -> None:
        written = {tensor.storage for step in self.plan.steps if not step.node for tensor in step.writes}
        self.poison([*self.arena, *(self.around(s) for s in written if s.kind in ("output", "external"))])
        rest = self.watched[len(self.arena) :]
        for (buffer, start, end), content in zip(rest, self.read(rest), strict=True):
            self.expected[buffer][start:end] = content
        born = defaultdict(list)
        for storage, (first, _) in self.plan.spans.items():
            born[first].append(self.around(storage))
        steps = itertools.groupby(itertools.chain(*recording.pieces), lambda span: span.step)
        for depth, level in enumerate(self.plan.levels):
            if depth:  # memory that is used again must not show its last contents
                if not self.is_small:
                    self.compare(born[depth], None)
                self.poison(born[depth])
            for step in level:
                for span in next(steps)[1]:
                    with closing(Commands(self.workspace.device)) as commands:
                        recording.record(commands, span)
                        commands.end()
                        self.slot.fence.submit(commands)
                        self.slot.fence.wait()
                near = dict.fromkeys(self.around(tensor.storage) for tensor in self.declared(step))
                self.compare(self.watched if self.is_small else list(near), step)
        if not self.is_small:
            self.compare(self.watched, None)

    def declared(self, step: Step) -> list[Tensor]:
        writes = [tensor for tensor in step.writes if tensor.numel and tensor.storage.kind != "weight"]
        return writes + [self.workspace.status] * bool(step.dispatch.fault)

    def compare(self, spans: list[Span], step: Step | None) -> None:
        """Accept the changes that `step` may make, and require all else in `spans` to be unchanged."""
        allowed = [(tensor, *self.locate(tensor.storage)) for tensor in (self.declared(step) if step else ())]
        for (buffer, start, end), actual in zip(spans, self.read(spans), strict=True):
            expected = self.expected[buffer][start:end]
            for tensor, home, offset in allowed:
                if home is buffer and start <= offset < end:
                    _elements(expected, tensor, offset - start)[...] = _elements(actual, tensor, offset - start)
            if not np.array_equal(expected.view(np.uint64), actual.view(np.uint64)):
                count = np.count_nonzero(expected != actual)
                culprit = _name(step) if step else "a shader"
                raise VkcoreError(f"Overrun: {culprit} wrote {count} bytes outside the tensors that it declares.")

    def check_barriers(self, recording: Recording) -> None:
        """This goes by the recorded barriers and the final addresses, so it checks the schedule and the arena too."""
        steps, status = self.plan.steps, self.workspace.status
        touched: dict[tuple[int, Buffer], list[_Access]] = defaultdict(list)
        for number, (step, barriers) in enumerate(zip(steps, recording.barriers_before, strict=True)):
            reads, raises = step.reads + [status] * step.dispatch.guarded, [status] * bool(step.dispatch.fault)
            for mode, tensors in (("read", reads), ("write", step.writes), ("raise", raises)):
                for tensor in tensors:
                    if tensor.numel and tensor.storage.kind != "weight":
                        (buffer, base), (start, end) = self.locate(tensor.storage), tensor.extent
                        touched[barriers, buffer].append(_Access(base + start, base + end, mode, number))
        for together in touched.values():
            reaching: list[_Access] = []
            for access in sorted(together):
                reaching = [other for other in reaching if other.end > access.start]
                for other in reaching:
                    if other.number != access.number and (access.mode != other.mode or access.mode == "write"):
                        rivals = " and ".join(_name(steps[item.number]) for item in (other, access))
                        raise VkcoreError(f"Missing barrier: {rivals} race on the same memory.")
                reaching.append(access)


def _name(step: Step) -> str:
    return f"shader {step.dispatch.shader.name}" + (f" of {describe(step.node)}" if step.node else "")


def _elements(memory: np.ndarray, tensor: Tensor, offset: int) -> np.ndarray:
    strides = [stride * tensor.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, f"u{tensor.itemsize}", memory, offset + tensor.extent[0], strides)
