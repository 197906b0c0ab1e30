"""Chooses the work of each step. It needs no device, and no result of the step before."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque

from vk_llm.engine.memory import Memory
from vk_llm.engine.sequence import Chunk, Sequence


class Scheduler:
    """A step is either one chunk of one prompt, or one token of every other running sequence. The two take turns.

    A chunk has at most `lengths[-1]` tokens. Unless the model `pads`, it has exactly one of the ascending `lengths`.
    Prompts are read one after another in the order that they came, so each finds the pages of those before it.
    """

    def __init__(self, memory: Memory, slots: int, lengths: list[int], pads: bool) -> None:
        self.memory, self._lengths, self._pads = memory, lengths, pads
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(slots)))
        self._reading: Sequence | None = None  # the running sequence whose prompt is not yet all scheduled
        self._is_prompts_turn = True

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step, which is empty if nothing can be done yet. Call `advance` once it is in the queue."""
        is_prompts_turn = self._is_prompts_turn
        if is_prompts_turn and (chunks := self._prompt_step()):
            self._is_prompts_turn = False
            return chunks
        self._is_prompts_turn = True
        return self._decode_step() or self._prompt_step()

    def advance(self, chunks: list[Chunk]) -> None:
        for sequence, _, end, samples in chunks:
            sequence.computed = end
            sequence.awaited += samples
            self.memory.advanced(sequence)
            if samples and sequence is self._reading:
                self._reading = None

    def restart(self) -> None:
        """Has every running sequence computed again from its start."""
        while self.running:
            self._preempt()
        self.memory.forget()

    def _prompt_step(self) -> list[Chunk]:
        if not (sequence := self._reading or self._admit()):
            return []
        count = min(self.memory.next_stop(sequence) - sequence.computed, self._lengths[-1])
        if not self._pads:
            count = self._lengths[bisect_right(self._lengths, count) - 1]
        end = sequence.computed + count
        return [Chunk(sequence, sequence.computed, end, end == sequence.length)]

    def _admit(self) -> Sequence | None:
        # A sequence that was preempted must wait for its last token, since all of its tokens are read again.
        if not (self.waiting and self._free_slots) or self.waiting[0].awaited:
            return None
        if not self.memory.admit(self.waiting[0], spare=len(self.running)):
            return None
        self._reading = sequence = self.waiting.popleft()
        sequence.slot, sequence.is_new = self._free_slots.pop(), True
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(sequence)
        return sequence

    def _decode_step(self) -> list[Chunk]:
        chunks = []
        for sequence in self.running:  # Preempting shortens this list from its end.
            if sequence is self._reading or sequence.length >= sequence.limit:
                continue
            while sequence.slot >= 0 and not self.memory.grow(sequence):
                self._preempt()
            if sequence.slot >= 0:
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + 1, True))
        return chunks

    def _preempt(self) -> None:
        """The newest sequence gives up its memory, and is first in line for more."""
        self.waiting.appendleft(self.running[-1])
        self._stop(self.running[-1])
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.memory.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1
        if sequence is self._reading:
            self._reading = None
