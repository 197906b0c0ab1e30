"""Where sequences keep what the model has read, and how much of a new prompt is there already."""

from __future__ import annotations

from collections import OrderedDict
from itertools import takewhile
from typing import Any, Protocol

from vk_llm.engine.pages import PageTable
from vk_llm.engine.sequence import Sequence
from vk_llm.history import MARGIN, History, Snapshot


class Memory(Protocol):
    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Makes room for a sequence and sets its `computed`, if that leaves `spare` pages for others to grow by.

        No other sequence is admitted until this one's last chunk has been scheduled, or it is released.
        """

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for the sequence's newest token, if there is any."""

    def next_stop(self, sequence: Sequence) -> int:
        """The furthest that the next chunk of a sequence's prompt may reach."""

    def advanced(self, sequence: Sequence) -> None:
        """Called once a step of the sequence is in the device's queue."""

    def release(self, sequence: Sequence) -> None: ...

    def forget(self) -> None:
        """Reuse nothing that was computed so far. No sequence is running."""


class PagedMemory:
    """For models that have nothing but a paged KV cache."""

    def __init__(self, table: PageTable) -> None:
        self.table = table

    def admit(self, sequence: Sequence, spare: int) -> bool:
        return self._start(sequence, self.table.find(sequence.tokens), spare)

    def _start(self, sequence: Sequence, shared: list[tuple[int, int]], spare: int) -> bool:
        sequence.computed = len(shared) * self.table.page_size
        return self.table.start(sequence, shared, spare)

    def grow(self, sequence: Sequence) -> bool:
        return self.table.grow(sequence)

    def next_stop(self, sequence: Sequence) -> int:
        return sequence.length

    def advanced(self, sequence: Sequence) -> None:
        self.table.publish(sequence)

    def release(self, sequence: Sequence) -> None:
        self.table.release(sequence)

    def forget(self) -> None:
        self.table.forget()


class StateMemory(PagedMemory):
    """For models that also have convolution or recurrent state, in `slots` slots of which padding takes the first.

    Such state cannot go back, so a beginning can be shared only if a snapshot was taken at its end. That costs no copy:
    the sequence leaves its slot behind, and its next step reads there and writes to a new one.
    """

    def __init__(self, table: PageTable, slots: int) -> None:
        super().__init__(table)
        self._free = list(range(1, slots))
        self._snapshots: OrderedDict[int, int] = OrderedDict()  # slots by the page table's names, oldest use first
        self._stops: dict[Sequence, list[int]] = {}  # the lengths at which a prompt is still to leave snapshots

    def admit(self, sequence: Sequence, spare: int) -> bool:
        found, size = self.table.find(sequence.tokens), self.table.page_size
        usable = max((at + 1 for at, (_, name) in enumerate(found) if name in self._snapshots), default=0)
        if not self._start(sequence, found[:usable], spare):
            return False
        sequence.source = 0  # At position 0 the state is ignored.
        if usable:
            sequence.source = self._snapshots[sequence.prefixes[-1]]
            self._snapshots.move_to_end(sequence.prefixes[-1])
        sequence.target = self._take_slot()
        # Where this prompt parts from an earlier one, others may too. Near its end, the next turn of a chat will.
        stops = {len(found), (sequence.length - MARGIN) // size}
        self._stops[sequence] = sorted(pages * size for pages in stops if pages > usable)
        return True

    def next_stop(self, sequence: Sequence) -> int:
        return next(iter(self._stops[sequence]), sequence.length)

    def advanced(self, sequence: Sequence) -> None:
        super().advanced(sequence)
        sequence.source, stops = sequence.target, self._stops[sequence]
        if stops and stops[0] == sequence.computed:
            del stops[0]
            if sequence.prefixes[-1] not in self._snapshots:
                self._snapshots[sequence.prefixes[-1]] = sequence.source
                sequence.target = self._take_slot()

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._free.append(sequence.target)
        del self._stops[sequence]

    def forget(self) -> None:
        super().forget()
        self._free += self._snapshots.values()
        self._snapshots.clear()

    def _take_slot(self) -> int:
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]


class SingleMemory:
    """For models whose cache is not paged, and so holds one sequence. `overwritten` is as in Abilities."""

    def __init__(self, model: Any, history: History, overwritten: tuple[str, ...], chunk: int) -> None:
        self._model, self._history, self._overwritten, self._chunk = model, history, overwritten, chunk
        self._snapshot_at = 0

    def admit(self, sequence: Sequence, spare: int) -> bool:
        history, tokens = self._history, sequence.tokens
        kept = sum(1 for _ in takewhile(bool, map(int.__eq__, history.tokens[: history.length], tokens[:-1])))
        sequence.computed, restored = history.begin(tokens[kept:], kept)
        for name, contents in restored.items():
            self._model.write_buffer(name, contents)
        if history.steady_length:  # Every chunk is computed for the length of the whole prompt.
            history.furthest = max(history.furthest, len(tokens))
        self._snapshot_at = history.next_snapshot(sequence.computed, self._chunk)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """A text whose rotary rates switch with its newest token gets no room, and so is computed again."""
        history = self._history
        return not (history.switches_once and history.furthest <= history.steady_length < sequence.length)

    def next_stop(self, sequence: Sequence) -> int:
        return self._snapshot_at or sequence.length

    def advanced(self, sequence: Sequence) -> None:
        history = self._history
        history.furthest = max(history.furthest, sequence.computed)
        if sequence.computed == self._snapshot_at:
            buffers = {name: self._model.read_buffer(name) for name in self._overwritten}
            history.snapshot, self._snapshot_at = Snapshot(sequence.computed, history.furthest, buffers), 0

    def release(self, sequence: Sequence) -> None:
        history = self._history
        history.tokens, history.length = list(sequence.tokens), min(sequence.computed, len(sequence.tokens))

    def forget(self) -> None:
        self._history.length = 0
