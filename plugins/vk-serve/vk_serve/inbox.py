"""Carries outputs from the engine's thread to the event loop.

The two share the interpreter's lock, and a write to a socket costs as much as dozens of tokens do. So a token only
joins a list, and the loop hands out all lists together, at most once in a screen's frame. The first and last token of
a reply go out at once.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from vk_llm.requests import Output

_FRAME_SECONDS = 1 / 60
_MOST_AT_ONCE = 512  # bounds the time and the bytes that catching up takes in one go


class Courier:
    """Wakes the inboxes that have outputs. After a quiet frame it does so at once."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._due: deque[Inbox] = deque()
        self._is_running = False

    def post(self, inbox: "Inbox") -> None:
        """Called on the engine's thread."""
        self._due.append(inbox)
        if not self._is_running:
            self._is_running = True
            self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        if not self._due:
            self._is_running = False
            if not self._due:  # the engine may have posted in between
                return
            self._is_running = True
        for _ in range(len(self._due)):
            inbox = self._due.popleft()
            inbox.is_posted = False
            inbox.wake()
        self.loop.call_later(_FRAME_SECONDS, self._deliver)


class Inbox:
    """The outputs of one request's choices. `on_finish` is called in the loop when a choice ends, read or not."""

    def __init__(self, courier: Courier, on_finish: Callable[[], None]) -> None:
        self.is_posted = False
        self._courier, self._on_finish = courier, on_finish
        self._outputs: deque[tuple[int, Output]] = deque()
        self._has_news = asyncio.Event()
        self.wake = self._has_news.set

    def listener(self, choice: int) -> Callable[[Output], None]:
        """The function that the engine calls with each output of that choice."""
        has_begun, call_in_loop = False, self._courier.loop.call_soon_threadsafe

        def listen(output: Output) -> None:
            nonlocal has_begun
            self._outputs.append((choice, output))
            if output.finish:
                call_in_loop(self._finished)
            elif not has_begun:
                has_begun = True
                call_in_loop(self.wake)
            elif not self.is_posted:
                self.is_posted = True
                self._courier.post(self)

        return listen

    async def take(self) -> dict[int, list[Output]]:
        """Waits for outputs, and returns them by choice."""
        while not self._outputs or not self._has_news.is_set():
            self._has_news.clear()
            await self._has_news.wait()
        taken: dict[int, list[Output]] = {}
        count = len(self._outputs)
        if count <= _MOST_AT_ONCE:
            self._has_news.clear()
        for _ in range(min(count, _MOST_AT_ONCE)):
            choice, output = self._outputs.popleft()
            taken.setdefault(choice, []).append(output)
        return taken

    def _finished(self) -> None:
        self._on_finish()
        self.wake()
