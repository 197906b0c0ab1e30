"""What the HTTP side needs of one engine, or of several replicas."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, Protocol

from vk_serve.errors import ApiError

Endpoint = Literal["chat", "completions", "embeddings"]
SWITCH_SECONDS = 0.0005  # Python's default lets the engine and the loop keep each other waiting for 5 ms


@dataclass(frozen=True)
class ServedModel:
    name: str
    context: int

    def check(self, asked: str) -> None:
        """A request may leave the name out, or give only its last part."""
        if asked not in ("", self.name, PurePath(self.name).name):
            message = f"The model {asked!r:.200} is not served here. Ask for {self.name!r}, or leave model out."
            raise ApiError(message, 404, "model", "model_not_found")


class Backend(Protocol):
    model: ServedModel

    @property
    def failure(self) -> str | None:
        """Why it can never answer again, if that is so."""

    async def stats(self) -> dict[str, dict[str, int]]:
        """The counters of each engine that works. Raises ApiError if none does."""

    def answer(self, endpoint: Endpoint, data: bytes) -> AsyncGenerator[bytes, None]:
        """Yields one JSON object, or server-sent events. It may raise ApiError. Closing it cancels the request."""
