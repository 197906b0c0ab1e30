"""The backend that hands each request to a replica."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from vk_serve import limits
from vk_serve.backend import Endpoint, ServedModel
from vk_serve.errors import ApiError, queue_is_full

_STATS_SECONDS = 10


class _ReplicaLost(Exception):
    pass


class Router:
    """`room` is how many requests all `count` replicas can hold."""

    failure = None  # Ray Serve replaces a replica that fails

    def __init__(self, handle: DeploymentHandle, model: ServedModel, count: int, room: int) -> None:
        self.model, self._handle, self._count, self._free = model, handle, count, room
        self._answer: Any = handle.options(method_name="answer", stream=True)

    async def stats(self) -> dict[str, dict[str, int]]:
        results = []
        with suppress(TimeoutError, RayServeException):
            results = await self._handle.broadcast("stats").results_async(
                timeout_s=_STATS_SECONDS, return_exceptions=True
            )
        if not (engines := {name: each[name] for each in results if isinstance(each, dict) for name in each}):
            raise _none_is_working()
        return engines

    async def answer(self, endpoint: Endpoint, data: bytes) -> AsyncGenerator[bytes, None]:
        """If its replica dies before the client has seen anything, a request starts again on another."""
        if not self._free:
            raise queue_is_full()
        self._free -= 1
        try:
            has_begun = False
            for _ in range(self._count + 1):
                with suppress(_ReplicaLost):
                    async with aclosing(self._attempt(endpoint, data)) as pieces:
                        async for piece in pieces:
                            has_begun = True
                            yield piece
                    return
                if has_begun:
                    break
            raise ApiError("The replica that had this request has stopped. Send it again.", 503)
        finally:
            self._free += 1

    async def _attempt(self, endpoint: Endpoint, data: bytes) -> AsyncGenerator[bytes, None]:
        response = self._answer.remote(endpoint, data)
        try:
            async with asyncio.timeout(limits.REPLICA_SECONDS):
                await anext(response)
            async for piece in response:
                if isinstance(piece, ApiError):
                    raise piece
                yield piece
        except (RayActorError, RayServeException) as error:
            raise _ReplicaLost from error
        except TimeoutError:
            raise _none_is_working() from None
        finally:
            response.cancel()


def _none_is_working() -> ApiError:
    return ApiError("No replica is working. Try again soon.", 503)
