"""Answers requests with one engine. It knows nothing of HTTP, so it can run in a replica too."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic_core import to_json
from vk_llm import LLM
from vk_llm.errors import ContextFull
from vk_llm.requests import Output

from vk_serve import chat, completions
from vk_serve.backend import Endpoint, ServedModel
from vk_serve.bodies import Body, ChatBody, CompletionBody, parse
from vk_serve.errors import ApiError, engine_stopped, queue_is_full
from vk_serve.inbox import Courier, Inbox
from vk_serve.plans import Json, Plan
from vkcore import VkcoreError

_QUICK_BODY_BYTES = 2**14  # parsing this takes less time than handing it to a thread
_QUICK_OUTPUTS = 256  # and so does writing this many outputs
_T = TypeVar("_T")


class Service:
    """`max_queue` choices may wait, beside those that the engine runs."""

    def __init__(self, llm: LLM, name: str, max_queue: int) -> None:
        self.model = ServedModel(name, llm.context)
        self._llm, self._room = llm, llm.parallel + max_queue
        self._admitted = 0  # choices that are being planned, wait or run
        self._courier: Courier | None = None
        llm.prepare()
        llm.codec.token_bytes(0)  # loads the tokenizer
        with suppress(VkcoreError):  # then only the requests that have a schema are refused
            llm.grammars.prepare()

    @property
    def failure(self) -> str | None:
        return None if self._llm.failure is None else str(self._llm.failure)

    async def stats(self) -> dict[str, dict[str, int]]:
        if self.failure is not None:
            raise engine_stopped(self.failure)
        return {"0": asdict(self._llm.stats())}

    async def answer(self, endpoint: Endpoint, data: bytes) -> AsyncGenerator[bytes, None]:
        if endpoint == "embeddings":
            raise ApiError("This model writes text. For embeddings, serve one of sentence-transformers.", param="model")
        held, jobs = 0, []

        def hold(count: int) -> None:
            """Sets how many places in the queue this request has."""
            nonlocal held
            if count > self._room:
                raise ApiError(f"The server takes at most {self._room} choices at once. Ask for fewer.", param="n")
            if self._admitted + count - held > self._room:
                raise queue_is_full()
            self._admitted, held = self._admitted + count - held, count

        try:
            hold(1)
            body, plan = await self._planned(endpoint, data)
            hold(len(plan.requests))
            self._courier = self._courier or Courier()
            inbox = Inbox(self._courier, on_finish=lambda: hold(max(held - 1, 0)))
            for index, request in enumerate(plan.requests):
                jobs.append(self._llm.submit(request, inbox.listener(index)))
            async with aclosing(self._written(body, plan, inbox)) as pieces:
                async for piece in pieces:
                    yield piece
        except ContextFull as error:
            param = "messages" if endpoint == "chat" else "prompt"
            raise ApiError(f"{error} Shorten it.", param=param, code="context_length_exceeded") from None
        except VkcoreError as error:
            raise (ApiError(str(error)) if self.failure is None else engine_stopped(self.failure)) from None
        finally:
            hold(0)
            for job in jobs:
                job.cancel()

    async def _planned(self, endpoint: Endpoint, data: bytes) -> tuple[Body, Plan]:
        is_small = len(data) <= _QUICK_BODY_BYTES
        body: Any = await _call(is_small, parse, ChatBody if endpoint == "chat" else CompletionBody, data)
        self.model.check(body.model)
        if endpoint == "chat":
            return body, await _call(False, chat.plan, body, self._llm)
        return body, await _call(is_small and completions.is_quick(body), completions.plan, body, self._llm)

    async def _written(self, body: Body, plan: Plan, inbox: Inbox) -> AsyncGenerator[bytes, None]:
        head = {
            "id": f"{plan.id_prefix}-{secrets.token_hex(12)}",
            "object": plan.chunk_object if body.stream else plan.whole_object,
            "created": int(time.time()),
            "model": self.model.name,
        }
        has_usage = body.stream_options.include_usage
        chunk = head | {"usage": None} if has_usage else head
        kept: list[list[Output]] = [[] for _ in plan.choices]
        unfinished, generated, cached = len(plan.choices), 0, [0] * len(plan.choices)
        events = [chunk | {"choices": [entry]} for entry in plan.openings]
        while unfinished:
            for index, outputs in (await inbox.take()).items():
                if outputs[-1].finish == "error":
                    raise self._failed(outputs[-1].error, plan)
                unfinished -= outputs[-1].finish is not None
                generated += sum(output.token is not None for output in outputs)
                cached[index] = max(cached[index], outputs[0].cached, outputs[-1].cached)
                if not body.stream:
                    kept[index] += outputs
                elif entry := plan.choices[index].chunk(outputs):
                    events.append(chunk | {"choices": [entry]})
            if body.stream and events and unfinished:
                yield _events(events)
                events = []
        prompt = sum(len(request.prompt) for request in plan.requests[:: body.n])
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(cached[:: body.n])},
        }
        if body.stream:
            yield _events(events + [head | {"choices": [], "usage": usage}] * has_usage) + b"data: [DONE]\n\n"
        else:
            yield await _call(generated <= _QUICK_OUTPUTS, _whole, head | {"usage": usage}, plan, kept)

    def _failed(self, cause: str, plan: Plan) -> ApiError:
        if self.failure is not None:
            return engine_stopped(self.failure)
        return ApiError(cause, 400 if plan.requests[0].grammar else 500)


async def _call(is_quick: bool, function: Callable[..., _T], *args: Any) -> _T:
    return function(*args) if is_quick else await asyncio.to_thread(function, *args)


def _events(events: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % to_json(event) for event in events])


def _whole(head: Json, plan: Plan, outputs: list[list[Output]]) -> bytes:
    return to_json(head | {"choices": [choice.whole(own) for choice, own in zip(plan.choices, outputs, strict=True)]})
