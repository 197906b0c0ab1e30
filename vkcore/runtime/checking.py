"""The checking mode: finds races and overruns, which no driver or validation layer sees on addressed memory."""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import closing

import numpy as np
import xxhash

from vkcore.errors import VkcoreError
from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.arrays import CHUNK_BYTES
from vkcore.program.report import describe
from vkcore.runtime.executor import Executor, Slot
from vkcore.runtime.planning.plan import Plan, Recording
from vkcore.runtime.planning.schedule import Access, accesses
from vkcore.runtime.resident import POISON
from vkcore.runtime.vulkan.commands import Commands
from vkcore.runtime.vulkan.memory import Buffer, aligned

GUARD_BYTES = 256
SMALL_BYTES = 1 << 19  # a model within this has all its memory compared after every dispatch
Span = tuple[Buffer, int, int]  # start and end


class Checker:
    """Runs a plan one dispatch at a time, beside a host copy of what memory should hold.

    In a large model only the surroundings of a dispatch's results are compared at once. The rest is compared when the
    call ends, and the weights after a plan's calls 1, 2, 4, 8 and so on.
    """

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[Plan, int] = weakref.WeakKeyDictionary()
        self._weights: bytes | None = None

    def __call__(self, executor: Executor, plan: Plan, recording: Recording, slot: Slot) -> None:
        run = _Run(executor, plan, slot)
        calls = self._calls[plan] = self._calls.get(plan, 0) + 1
        run.check_barriers(recording)
        if not run.is_small and self._weights is None:
            self._weights = run.digest_weights()
        run.execute(recording)
        if not run.is_small and calls.bit_count() == 1 and run.digest_weights() != self._weights:
            raise VkcoreError("Overrun: a shader wrote into the weights. Run the model's ops one by one to find it.")


class _Run:
    def __init__(self, executor: Executor, plan: Plan, slot: Slot) -> None:
        self.executor, self.plan, self.slot = executor, plan, slot
        self.resident = resident = executor.resident
        self.arena: list[Span] = [(b, 0, size) for b, size in zip(executor.arena, plan.arena_sizes, strict=False)]
        self.staging: list[Span] = [(b, 0, size) for b, size in zip(slot.staging, plan.staging_sizes, strict=False)]
        self.watched = [*self.arena, *self.staging, *((block, 0, block.size) for block in resident.blocks)]
        self.is_small = sum(end for _, _, end in self.watched) <= SMALL_BYTES
        if not self.is_small:
            changing = [self.around(storage) for storage in resident.places if storage.kind != "weight"]
            self.watched = [*self.arena, *self.staging, *changing]
        # Pages that are never touched, such as those that stand for weights, cost nothing.
        self.expected = {buffer: np.empty(buffer.size, np.uint8) for buffer, _, _ in self.watched}

    def locate(self, storage: Storage) -> tuple[Buffer, int]:
        return self.executor.locate(self.plan, self.slot, storage)

    def around(self, storage: Storage) -> Span:
        buffer, offset = self.locate(storage)
        return buffer, offset - GUARD_BYTES, offset + aligned(storage.size) + GUARD_BYTES

    def read(self, spans: list[Span]) -> list[np.ndarray]:
        """Mapped memory is shown, not copied."""
        found = [b.array[start:end] if len(b.array) else np.empty(end - start, np.uint8) for b, start, end in spans]
        self.resident.transfer.download(
            (b, start, array) for (b, start, _), array in zip(spans, found, strict=True) if not len(b.array)
        )
        return found

    def digest_weights(self) -> bytes:
        ends: dict[Buffer, int] = {}  # weights come first in their blocks
        for storage in self.resident.places:
            if storage.kind == "weight":
                buffer, _, ends[buffer] = self.around(storage)
        digest = xxhash.xxh3_128()
        for buffer, end in ends.items():
            for start in range(0, end, CHUNK_BYTES):
                digest.update(self.read([(buffer, start, min(start + CHUNK_BYTES, end))])[0].data)
        return digest.digest()

    def poison(self, spans: list[Span]) -> None:
        for buffer, start, end in spans:
            self.resident.transfer.fill(buffer, start, end - start, POISON)
            self.expected[buffer][start:end] = POISON & 0xFF
        self.resident.transfer.flush()

    def execute(self, recording: Recording) -> None:
        self.poison([*self.arena, *(self.around(s) for s in self.plan.staging if s.kind == "output")])
        rest = self.watched[len(self.arena) :]
        for (buffer, start, end), content in zip(rest, self.read(rest), strict=True):
            self.expected[buffer][start:end] = content
        born = defaultdict(list)
        for storage, (first, _) in self.plan.spans.items():
            born[first].append(self.around(storage))
        for number, level in enumerate(self.plan.levels):
            if number:  # memory that is used again must not show its last contents
                if not self.is_small:
                    self.compare(born[number], None)
                self.poison(born[number])
            for dispatch in level:
                with closing(Commands(self.resident.device)) as commands:
                    recording.record(commands, dispatch)
                    commands.end()
                    self.slot.fence.submit(commands)
                    self.slot.fence.wait()
                near = dict.fromkeys(self.around(tensor.storage) for tensor in self.declared(dispatch))
                self.compare(self.watched if self.is_small else list(near), dispatch)
        if not self.is_small:
            self.compare(self.watched, None)

    def declared(self, dispatch: Dispatch) -> list[Tensor]:
        writes = [tensor for tensor in dispatch.writes if tensor.numel and tensor.storage.kind != "weight"]
        return writes + [self.resident.status] * bool(dispatch.fault)

    def compare(self, spans: list[Span], dispatch: Dispatch | None) -> None:
        """Take in what `dispatch` may write, and require everything else in `spans` to be as it was."""
        allowed = [(tensor, *self.locate(tensor.storage)) for tensor in (self.declared(dispatch) if dispatch else ())]
        for (buffer, start, end), actual in zip(spans, self.read(spans), strict=True):
            expected = self.expected[buffer][start:end]
            for tensor, home, offset in allowed:
                if home is buffer and start <= offset < end:
                    _elements(expected, tensor, offset - start)[...] = _elements(actual, tensor, offset - start)
            if not np.array_equal(expected.view(np.uint64), actual.view(np.uint64)):
                count = np.count_nonzero(expected != actual)
                culprit = _name(dispatch) if dispatch else "a shader"
                raise VkcoreError(f"Overrun: {culprit} wrote {count} bytes outside the tensors that it declares.")

    def check_barriers(self, recording: Recording) -> None:
        """By recorded barriers and final addresses, so that it checks the schedule and the memory plan too."""
        touched: dict[tuple[int, Buffer], list[tuple[Access, Dispatch]]] = defaultdict(list)
        for dispatch, barriers in zip(self.plan.dispatches, recording.barriers_before, strict=True):
            for access in accesses(dispatch, self.resident.status):
                buffer, base = self.locate(access.storage)
                placed = access._replace(start=base + access.start, end=base + access.end)
                touched[barriers, buffer].append((placed, dispatch))
        for together in touched.values():
            reaching: list[tuple[Access, Dispatch]] = []
            for access, dispatch in sorted(together, key=lambda pair: pair[0].start):
                reaching = [pair for pair in reaching if pair[0].end > access.start]
                for other, rival in reaching:
                    if rival is not dispatch and access.conflicts(other):
                        raise VkcoreError(
                            f"Missing barrier: {_name(rival)} and {_name(dispatch)} race on the same memory."
                        )
                reaching.append((access, dispatch))


def _name(dispatch: Dispatch) -> str:
    return f"shader {dispatch.shader.name}" + (f" of {describe(dispatch.node)}" if dispatch.node else "")


def _elements(memory: np.ndarray, tensor: Tensor, offset: int) -> np.ndarray:
    strides = [stride * tensor.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, f"u{tensor.itemsize}", memory, offset + tensor.extent[0], strides)
