"""Runs requests, a step at a time. While the device computes a step, the host reads the last and queues the next."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vk_llm.engine.memory import Memory, PagedMemory
from vk_llm.engine.runner import Runner
from vk_llm.engine.scheduler import Scheduler
from vk_llm.engine.sequence import Chunk, Sequence
from vk_llm.reply_text import ReplyText
from vk_llm.requests import Finish, Output, Request, Stats
from vk_llm.sampling import NOT_FINITE
from vk_llm.slot_sampling import read_logprobs
from vkcore import VkcoreError

Listener = Callable[[Output], object]


@dataclass(eq=False)
class Reply:
    request: Request
    listener: Listener
    text: ReplyText
    stop_ids: frozenset[int]


class Engine:
    """Only one thread may use it."""

    def __init__(self, runner: Runner, memory: Memory) -> None:
        self.runner = runner
        self._scheduler = Scheduler(memory, runner.slots, runner.lengths, runner.abilities.pads)
        self._replies: dict[Sequence, Reply] = {}
        self._constrained: set[Sequence] = set()
        self._queued: deque[tuple[list[Chunk], Any]] = deque()
        self._totals = Stats()

    @property
    def is_idle(self) -> bool:
        return not (self._replies or self._queued)

    def stats(self) -> Stats:
        """Any thread may ask for these."""
        scheduler, memory = self._scheduler, self._scheduler.memory
        stats = replace(self._totals, running=len(scheduler.running), waiting=len(scheduler.waiting))
        if isinstance(memory, PagedMemory):
            stats.pages, stats.free_pages = memory.table.capacity, memory.table.free
        stats.preemptions = scheduler.preemptions
        return stats

    def add(self, sequence: Sequence, reply: Reply) -> None:
        self._replies[sequence] = reply
        self._scheduler.add(sequence)
        self._totals.prompt_tokens += len(sequence.tokens)
        if reply.request.grammar:
            self._constrained.add(sequence)
        if sequence.length >= sequence.limit:
            self._finish(sequence, Output("", finish="length"))

    def cancel(self, sequence: Sequence) -> None:
        if self._replies.pop(sequence, None):
            self._scheduler.remove(sequence)
            self._constrained.discard(sequence)

    def fail(self, message: str) -> None:
        """Ends every reply with an error. The engine cannot be used afterwards."""
        replies, self._replies = self._replies, {}
        for reply in replies.values():
            _tell(reply, Output("", finish="error", error=message))

    def step(self) -> None:
        # A grammar must see a token before it can say which may follow, so its steps cannot be queued ahead.
        if self._queued and any(sequence.awaited for sequence in self._constrained):
            self._collect()
            return
        if chunks := self._scheduler.schedule():
            self._submit(chunks)
        if len(self._queued) > bool(chunks):
            self._collect()

    def _submit(self, chunks: list[Chunk]) -> None:
        first = chunks[0].sequence
        if first.is_new:
            first.is_new = False
            self.runner.start(first, self._replies[first].request)
        if self._constrained and not (chunks := self._masked(chunks)):
            return
        self._queued.append((chunks, self.runner.submit(chunks)))
        self._scheduler.advance(chunks)
        self._totals.steps += 1

    def _masked(self, chunks: list[Chunk]) -> list[Chunk]:
        """Writes the masks of a step. Returns the chunks that remain, as a grammar may fail."""
        masked = [chunk.sequence for chunk in chunks if chunk.samples and chunk.sequence in self._constrained]
        for sequence in masked:
            grammar = self._replies[sequence].request.grammar
            assert grammar
            try:
                grammar.fill(self.runner.mask_of(sequence))
            except VkcoreError as error:
                self._finish(sequence, Output("", finish="error", error=str(error)))
        if masked:
            self.runner.write_masks()
        return [chunk for chunk in chunks if chunk.sequence in self._replies]

    def _collect(self) -> None:
        chunks, pending = self._queued.popleft()
        results = pending.result()
        is_spoiled = False
        for (sequence, _, _, samples), token, row in zip(chunks, results[:, 0].tolist(), results, strict=False):
            sequence.awaited -= samples
            if not (samples and (reply := self._replies.get(sequence))):
                continue
            if token >= 0:
                self._extend(sequence, reply, token, row)
            else:
                is_spoiled = True
                self._finish(sequence, Output("", finish="error", error=f"No token could be drawn: {NOT_FINITE}."))
        if is_spoiled:  # Its pages may hold NaN, which a mask does not hide from a later owner.
            self._scheduler.restart()
            self.runner.model.reset()

    def _extend(self, sequence: Sequence, reply: Reply, token: int, row: np.ndarray) -> None:
        request = reply.request
        if len(sequence.tokens) == len(request.prompt):
            self._totals.cached_tokens += sequence.cached or 0
        sequence.tokens.append(token)
        self._totals.generated_tokens += 1
        logprobs = None if request.logprobs is None else read_logprobs(row, request.logprobs)
        is_end = token in reply.stop_ids
        text = "" if is_end else reply.text.add(token)
        finish: Finish | None = None
        if is_end or reply.text.is_stopped:
            finish = "stop"
        elif len(sequence.tokens) >= sequence.limit:
            finish = "length" if len(sequence.tokens) - len(request.prompt) == request.max_tokens else "context"
        elif request.grammar:
            try:
                request.grammar.accept(token)
            except VkcoreError as error:
                self._finish(sequence, Output(text, token, logprobs, "error", str(error)))
                return
        if finish:
            self._finish(sequence, Output(text + reply.text.finish(), token, logprobs, finish))
        elif not _tell(reply, Output(text, token, logprobs, None, "", sequence.cached or 0)):
            self.cancel(sequence)

    def _finish(self, sequence: Sequence, output: Output) -> None:
        reply = self._replies[sequence]
        self.cancel(sequence)
        _tell(reply, output._replace(cached=sequence.cached or 0))


def _tell(reply: Reply, output: Output) -> bool:
    """Returns False if the listener failed, which must not end the replies of others."""
    try:
        reply.listener(output)
    except Exception:
        logging.getLogger(__name__).exception("A listener failed, so its reply is cancelled.")
        return False
    return True
