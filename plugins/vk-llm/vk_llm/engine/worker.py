"""Runs an engine on a thread of its own, and takes requests from any other."""

from __future__ import annotations

import operator
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial

from vk_llm.engine.engine import Engine, Listener, Reply
from vk_llm.engine.sequence import Sequence
from vk_llm.errors import ContextFull, cause_of
from vk_llm.reply_text import ReplyText
from vk_llm.requests import Request
from vk_llm.slot_sampling import settings_row
from vk_llm.text import Codec
from vkcore import VkcoreError

_CLOSING_SECONDS = 0.25  # how long `close` waits for a step, after which the thread finishes alone
_CLOSED = "The model is closed."


class Job:
    """A reply that is under way."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel

    def cancel(self) -> None:
        """Ends the reply at the next step, and frees its pages. It does nothing if the reply has ended."""
        self._cancel()


class Worker:
    """The thread ends, and frees the device's memory, when this object is closed or dropped."""

    def __init__(self, engine: Engine, codec: Codec) -> None:
        self.engine, self._codec, self._loop = engine, codec, _Loop(engine)
        self._thread = threading.Thread(target=self._loop.run, name="vk-llm engine", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.inbox.put, None)
        self._stop.atexit = False

    @property
    def failure(self) -> BaseException | None:
        return self._loop.failure

    def submit(self, request: Request, listener: Listener) -> Job:
        sequence, codec, loop = self._sequence(request), self._codec, self._loop
        after = sequence.tokens if request.continues and self.engine.runner.continues_prompts else ()
        tidies = codec.tidies_spaces and not request.grammar
        text = ReplyText(
            codec, after=after, stop=request.stop, keeps_special=request.keeps_special, tidies_spaces=tidies
        )
        # A grammar allows nothing but an end once its text is complete.
        stop_ids = frozenset(() if request.ignore_eos and not request.grammar else codec.stop_ids)
        with loop.lock:
            if loop.ending or not self._stop.alive:
                raise VkcoreError(loop.ending or _CLOSED)
            loop.inbox.put(partial(self.engine.add, sequence, Reply(request, listener, text, stop_ids)))
        return Job(lambda: self._loop.inbox.put(partial(self.engine.cancel, sequence)))

    def close(self) -> None:
        self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS)

    def _sequence(self, request: Request) -> Sequence:
        """Checks all that could go wrong on the engine's thread, where an error would end everyone's replies."""
        context, vocabulary, most = self.engine.runner.context, self.engine.runner.layout.vocabulary, request.max_tokens
        try:
            tokens = list(map(operator.index, request.prompt))
        except TypeError:
            tokens = []
        if not tokens:
            raise VkcoreError("The prompt must be a flat sequence of one or more token ids.")
        if len(tokens) > context:
            raise ContextFull(f"The prompt has {len(tokens)} tokens; the context holds {context}.")
        for owner, ids in (("prompt", tokens), ("logit bias", list(request.sampling.logit_bias))):
            if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
                stray = min(ids) if min(ids) < 0 else max(ids)
                raise VkcoreError(f"The {owner} has the token {stray}, but the model's are 0 to {vocabulary - 1}.")
        if most is not None and not (isinstance(most, int) and most >= 0):
            raise VkcoreError(f"max_tokens must be an integer of at least 0, not {most!r}.")
        if not isinstance(request.stop, list | tuple) or not all(isinstance(text, str) for text in request.stop):
            raise VkcoreError("stop must be a list of strings.")
        settings_row(request.sampling, 0, logprobs=request.logprobs, is_masked=False)
        longest = self.engine.runner.longest(len(tokens))
        return Sequence(tokens, longest if most is None else min(len(tokens) + most, longest))


class _Loop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None stops the loop
        self.lock = threading.Lock()
        self.failure: BaseException | None = None
        self.ending = ""  # why no more requests are taken

    def run(self) -> None:
        try:
            while self._take_messages():
                self._engine.step()
        except BaseException as error:
            self.failure = error
        with self.lock:
            self.ending = f"The engine has stopped: {cause_of(self.failure)}." if self.failure else _CLOSED
        while not self.inbox.empty():
            if message := self.inbox.get():
                message()
        self._engine.fail(self.ending)
        self._engine.runner.model.close()

    def _take_messages(self) -> bool:
        while self._engine.is_idle or not self.inbox.empty():
            if (message := self.inbox.get()) is None:
                return False
            message()
        return True
