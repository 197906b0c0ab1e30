"""A language model that answers many prompts at once."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

from vk_llm import console, store
from vk_llm.engine.worker import Job, Worker
from vk_llm.errors import ContextFull
from vk_llm.recipe import MAX_TOKENS, recipe_of
from vk_llm.requests import Output, Request, Stats
from vk_llm.sampling import sampling_of
from vkcore import VkcoreError

if TYPE_CHECKING:
    from vk_llm.engine.engine import Engine
    from vk_llm.grammar import Grammars
    from vk_llm.text import Codec

Pieces = Generator[str, None, None]
Messages = Sequence[Mapping[str, Any]]


class LLM:
    """`model` and the options mean what they do on the command line. Any number of threads may use it.

    Up to `parallel` sequences run at once, and others wait. Their KV cache holds `cache_tokens` tokens in all.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantize: str = "none",
        precision: str | None = None,
        calibrate: bool = False,
        lora: str | os.PathLike[str] | None = None,
        context: int | None = None,
        device: int | str | None = None,
        trust_remote_code: bool = False,
        parallel: int = 8,
        cache_tokens: int | None = None,
    ) -> None:
        name = os.fspath(model)
        recipe = recipe_of(name, quantize, context, trust_remote_code, precision, calibrate, lora, parallel)
        if cache_tokens is not None and not (isinstance(cache_tokens, int) and cache_tokens > 0):
            raise VkcoreError(f"cache_tokens must be a positive integer, not {cache_tokens!r}.")
        entry = store.find_or_build(recipe, device)
        self._start(store.load(recipe, entry, device, cache_tokens), entry.codec)

    @classmethod
    def _around(cls, engine: Engine, codec: Codec) -> LLM:
        """For callers that have loaded the engine themselves."""
        llm = cls.__new__(cls)
        llm._start(engine, codec)
        return llm

    def _start(self, engine: Engine, codec: Codec) -> None:
        runner = engine.runner
        self.codec, self.context, self.vocabulary = codec, runner.context, runner.layout.vocabulary
        self.parallel = runner.slots  # 1 if the model cannot run in batches
        self._worker = Worker(engine, codec)

    @overload
    def generate(self, prompt: str, *, stream: Literal[True], **options: Any) -> Pieces: ...
    @overload
    def generate(self, prompt: str, *, stream: Literal[False] = False, **options: Any) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], **options: Any) -> list[str]: ...

    def generate(self, prompt: Any, *, stream: bool = False, **options: Any) -> Any:
        """Continues a text, or each of a list of texts, with no chat template. With `stream`, it comes in pieces.

        The options are `max_tokens`, `stop`, `json_schema`, and the fields of `Sampling`.
        """
        is_one = isinstance(prompt, str)
        if not is_one and not (isinstance(prompt, list | tuple) and all(isinstance(text, str) for text in prompt)):
            raise VkcoreError("The prompt must be a string or a list of strings.")
        prompts = [self.codec.encode(text, context=self.context) for text in ([prompt] if is_one else prompt)]
        return self._answer([self._request(ids, True, **options) for ids in prompts], is_one, stream)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Pieces: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Any) -> str: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Any) -> list[str]: ...

    def chat(self, messages: Any, *, stream: bool = False, **options: Any) -> Any:
        """The assistant's next message in a conversation, or in each of a list of them.

        The options are those of `generate`, and `template_options`: further variables for the chat template.
        """
        if not self.codec.chat_template:
            raise VkcoreError("The model has no chat template. Use generate, or an instruction-tuned model.")
        is_list = isinstance(messages, list | tuple) and bool(messages)
        is_one = not (is_list and isinstance(messages[0], list | tuple))
        chats, variables = [messages] if is_one else messages, options.pop("template_options", None)
        if not is_list or not all(chat and all(isinstance(item, Mapping) for item in chat) for chat in chats):
            raise VkcoreError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        prompts = [self.codec.encode_chat(chat, context=self.context, options=variables) for chat in chats]
        return self._answer([self._request(ids, False, **options) for ids in prompts], is_one, stream)

    def submit(self, request: Request, listener: Callable[[Output], object]) -> Job:
        """Starts a reply. `listener` gets each token on the engine's thread, so it must not block."""
        return self._worker.submit(request, listener)

    def stream(self, request: Request) -> Generator[Output, None, None]:
        """Yields a reply's outputs. Closing the generator cancels the rest."""
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        job = self.submit(request, outputs.put)
        try:
            while not (output := outputs.get()).finish:
                yield output
            yield output
        finally:
            job.cancel()

    def prepare(self, prompt_length: int | None = None) -> None:
        """Makes the plans and pipelines now, so that no request waits for one; or only those of one prompt."""
        with console.progress("Preparing shaders") as advance:
            self._worker.engine.runner.prepare(prompt_length, advance)

    def stats(self) -> Stats:
        return self._worker.engine.stats()

    @property
    def failure(self) -> BaseException | None:
        """The error that stopped the engine, such as a lost device."""
        return self._worker.failure

    @cached_property
    def grammars(self) -> Grammars:
        from vk_llm.grammar import Grammars

        return Grammars(self.codec, self.vocabulary)

    def close(self) -> None:
        """Ends the replies that are under way with an error, and frees the device's memory."""
        self._worker.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, requests: list[Request], is_one: bool, stream: bool) -> Any:
        if stream and not is_one:
            raise VkcoreError("Only one reply can be streamed. Give one prompt, or leave out stream.")
        if stream:
            return self._pieces(requests[0])
        replies = self._whole_replies(requests)
        return replies[0] if is_one else replies

    def _request(
        self,
        ids: list[int],
        continues: bool,
        /,
        max_tokens: int | None = MAX_TOKENS,
        stop: str | Sequence[str] = (),
        json_schema: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Request:
        grammar = None if json_schema is None else self.grammars.json(json_schema)
        stops = (stop,) if isinstance(stop, str) else stop
        return Request(ids, max_tokens, sampling_of(**settings), stops, grammar=grammar, continues=continues)

    def _pieces(self, request: Request) -> Pieces:
        with closing(self.stream(request)) as outputs:
            for output in outputs:
                if output.text:
                    yield output.text
        raise_if_cut_short(output, self.context)

    def _whole_replies(self, requests: list[Request]) -> list[str]:
        """A reply that fills the context ends there, so that the others are not lost."""
        arrived: queue.SimpleQueue[tuple[list[str], Output]] = queue.SimpleQueue()
        replies: list[list[str]] = [[] for _ in requests]
        jobs, unfinished = [], len(requests)
        try:
            for request, pieces in zip(requests, replies, strict=True):
                jobs.append(self.submit(request, lambda output, pieces=pieces: arrived.put((pieces, output))))  # type: ignore[misc]
            while unfinished:
                pieces, output = arrived.get()
                if output.finish == "error":
                    raise VkcoreError(output.error)
                pieces.append(output.text)
                unfinished -= bool(output.finish)
        finally:
            for job in jobs:
                job.cancel()
        return ["".join(pieces) for pieces in replies]


def raise_if_cut_short(last: Output, context: int) -> None:
    if last.finish == "error":
        raise VkcoreError(last.error)
    if last.finish == "context":
        raise ContextFull(f"The context of {context} tokens is full.")
