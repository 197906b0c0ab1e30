"""Sends a backend's answer to a client, and gives it up when the client leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from vk_serve.errors import ApiError
from vk_serve.metrics import Metrics

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_CLIENT_LEFT = 499  # for the metrics only, as nginx counts it


def refusal(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


class Relay(Response):
    """Nothing is sent before the first piece, so an error up to then has its own status."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], metrics: Metrics) -> None:
        self._pieces, self._metrics = pieces, metrics
        self._status, self._started = _CLIENT_LEFT, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._pieces), asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(self._watch(receive, deadline))
                try:
                    await self._send(scope, receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
        self._metrics.count(self._status, time.monotonic() - self._started)

    async def _watch(self, receive: Receive, deadline: asyncio.Timeout) -> None:
        await receive()  # the body has been read, so this can only tell that the client left
        deadline.reschedule(0)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            piece = await anext(self._pieces)
        except ApiError as error:
            self._status = error.status
            return await refusal(error)(scope, receive, send)
        if not piece.startswith(b"data:"):
            self._status = 200
            return await Response(piece, media_type="application/json")(scope, receive, send)
        self._metrics.first_token.observe(time.monotonic() - self._started)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        status, last = 200, b""
        try:
            while piece:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(self._pieces, b"")
        except ApiError as error:
            status, last = error.status, b"data: %b\n\n" % to_json(error.body)
        self._status = status
        await send({"type": "http.response.body", "body": last})
