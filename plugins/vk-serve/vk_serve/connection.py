"""Cuts off a client that has stopped reading.

uvicorn would keep its socket and its unsent bytes for ever, and wait for it at shutdown.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from vk_serve import limits

_CHECK_SECONDS = 1


class Connection(H11Protocol):  # unlike httptools, h11 limits the size of headers
    _check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so writing pauses whenever the kernel's buffer is full

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(0, self.loop.time())

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch(self, unsent: int, since: float) -> None:
        if (now_unsent := self.transport.get_write_buffer_size()) != unsent:
            since = self.loop.time()
        if self.loop.time() - since > limits.STALL_SECONDS:
            self.transport.abort()
        else:
            self._check = self.loop.call_later(_CHECK_SECONDS, self._watch, now_unsent, since)

    def _stop_watching(self) -> None:
        if self._check:
            self._check.cancel()
