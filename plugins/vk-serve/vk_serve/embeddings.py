"""`/v1/embeddings`: the backend for a sentence-transformers model."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic_core import to_json
from vk_llm.errors import ContextFull

from vk_serve import limits
from vk_serve.backend import Endpoint, ServedModel
from vk_serve.bodies import EmbeddingBody, parse
from vk_serve.errors import ApiError, engine_stopped, queue_is_full
from vkcore import VkcoreError

if TYPE_CHECKING:
    from vk_embed import Embedder


class EmbeddingService:
    """It holds up to `room` requests. `truncate` is the default for those that do not say."""

    def __init__(self, embedder: Embedder, name: str, room: int, truncate: bool) -> None:
        self.model = ServedModel(name, embedder.context)
        self._embedder, self._free, self._truncate = embedder, room, truncate

    @property
    def failure(self) -> str | None:
        return None if self._embedder.failure is None else str(self._embedder.failure)

    async def stats(self) -> dict[str, dict[str, int]]:
        if self.failure is not None:
            raise engine_stopped(self.failure)
        return {"0": asdict(self._embedder.stats())}

    async def answer(self, endpoint: Endpoint, data: bytes) -> AsyncGenerator[bytes, None]:
        if endpoint != "embeddings":
            raise ApiError("This model embeds text, and writes none. Use /v1/embeddings.", param="model")
        if not self._free:
            raise queue_is_full()
        self._free -= 1
        try:
            form, sequences = await asyncio.to_thread(self._read, data)
            vectors = await asyncio.wrap_future(self._embedder.submit(sequences))
            reply = await asyncio.to_thread(self._written, vectors, form, sum(map(len, sequences)))
        except VkcoreError as error:
            raise (ApiError(str(error), 500) if self.failure is None else engine_stopped(self.failure)) from None
        finally:
            self._free += 1
        yield reply

    def _read(self, data: bytes) -> tuple[str, list[np.ndarray]]:
        body, dimensions = parse(EmbeddingBody, data), self._embedder.dimensions
        self.model.check(body.model)
        if body.dimensions not in (None, dimensions):
            raise ApiError(f"This model's vectors have {dimensions} dimensions. Leave it out.", param="dimensions")
        is_one = isinstance(body.input, str) or not body.input or isinstance(body.input[0], int)
        inputs: Any = [body.input] if is_one else body.input
        if len(inputs) > limits.INPUTS:
            raise ApiError(f"A request may have {limits.INPUTS} inputs. Split it.", param="input")
        truncate = self._truncate if body.truncate is None else body.truncate
        try:
            return body.encoding_format, self._embedder.tokenize(inputs, truncate=truncate)
        except VkcoreError as error:
            code = "context_length_exceeded" if isinstance(error, ContextFull) else None
            raise ApiError(str(error), param="input", code=code) from None

    def _written(self, vectors: np.ndarray, form: str, tokens: int) -> bytes:
        rows = [row.tolist() if form == "float" else base64.b64encode(row).decode() for row in vectors.astype("<f4")]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return to_json({"object": "list", "data": data, "model": self.model.name, "usage": usage})
