"""An embedding model that any number of threads share."""

import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

import numpy as np
from vk_llm import console, store
from vk_llm.entries import Entry
from vk_llm.file_source import FileSource
from vk_llm.recipe import recipe_of
from vk_llm.requests import Stats

import vkcore
from vk_embed.description import Description
from vk_embed.inputs import Inputs
from vk_embed.scheduler import Job, Scheduler
from vk_embed.source import ModularSource
from vk_embed.worker import Worker
from vkcore import VkcoreError

Input = str | Sequence[int] | np.ndarray


class Embedder:
    """`model` and the options mean what they do on the command line. A batch holds up to `parallel` texts."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantize: str = "none",
        precision: str | None = None,
        context: int | None = None,
        device: int | str | None = None,
        trust_remote_code: bool = False,
        parallel: int = 32,
    ) -> None:
        recipe = recipe_of(os.fspath(model), quantize, context, trust_remote_code, precision, False, None, parallel)
        if isinstance(source := recipe.source, FileSource):
            raise VkcoreError(
                f"{model} is a single file. Give the folder or hub name of a sentence-transformers model."
            )
        recipe = replace(recipe, source=ModularSource(source.name, source.is_local), builder="vk_embed.building")

        def load(entry: Entry) -> vkcore.Model:
            with console.progress("Loading") as advance:
                return vkcore.load(entry.path, device, progress=advance)

        entry = store.find_or_build(recipe, device)
        description, scheduler = Description.read(entry.metadata), Scheduler(parallel, entry.context)
        self.context, self.dimensions = entry.context, description.dimensions
        self._inputs = Inputs(entry.codec, description, entry.context)
        loaded = store.load_with(load, recipe, entry, device)
        # If the largest batch does not fit the device, that shows now, and not in the middle of serving.
        loaded.prepare([self._inputs.padded([], *scheduler.shape_for(entry.context))])
        self._worker = Worker(loaded, self._inputs, scheduler)
        self._stop = weakref.finalize(self, self._worker.stop)
        self._stop.atexit = False

    def embed(self, inputs: str | Sequence[Input], *, truncate: bool = False) -> np.ndarray:
        """The float32 vector of a text, or a row for each text or list of token ids in a list."""
        if isinstance(inputs, str):
            return self.embed([inputs], truncate=truncate)[0]
        future = self.submit(self.tokenize(inputs, truncate=truncate))
        try:
            return future.result()
        finally:
            future.cancel()

    def tokenize(self, inputs: Sequence[Input], *, truncate: bool = False) -> list[np.ndarray]:
        """The token ids that the model reads for each input. One too long is refused, or with `truncate` cut."""
        kinds = str | Sequence | np.ndarray
        if isinstance(inputs, str) or not (isinstance(inputs, kinds) and all(isinstance(it, kinds) for it in inputs)):
            raise VkcoreError("The inputs must be a list of texts, or of lists of token ids.")
        sequences = []
        for index, item in enumerate(inputs):
            try:
                sequences.append(self._inputs.ids(item, truncate))
            except VkcoreError as error:
                raise type(error)(f"Input {index} cannot be embedded. {error}") from None
        return sequences

    def submit(self, inputs: Sequence[Input]) -> Future[np.ndarray]:
        """Starts `embed` of a list. Cancelling the future drops the inputs that are in no batch yet."""
        job = Job(self.tokenize(inputs), self.dimensions)
        if job.left:
            self._worker.submit(job)
        else:
            job.future.set_result(job.vectors)
        return job.future

    def stats(self) -> Stats:
        return replace(self._worker.stats)

    @property
    def failure(self) -> BaseException | None:
        """The error that stopped the model, such as a lost device."""
        return self._worker.failure

    def close(self) -> None:
        """Ends the requests that are under way with an error, and frees the device's memory."""
        self._stop()
        self._worker.thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
