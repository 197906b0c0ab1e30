"""Runs batches on a thread of its own, and takes requests from any other."""

import queue
import threading
from concurrent.futures import InvalidStateError
from contextlib import suppress

import numpy as np
from vk_llm.errors import cause_of
from vk_llm.requests import Stats

from vk_embed.inputs import Inputs
from vk_embed.scheduler import Batch, Job, Scheduler
from vkcore import Model, VkcoreError

_NOT_FINITE = "The model's result is not finite. Use --precision fp32, or check its weights."


class Worker:
    def __init__(self, model: Model, inputs: Inputs, scheduler: Scheduler) -> None:
        self._model, self._inputs, self._scheduler = model, inputs, scheduler
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None stops the thread
        self._lock, self._ending = threading.Lock(), ""  # why no more requests are taken
        self.failure: BaseException | None = None
        self.stats = Stats()
        self.thread = threading.Thread(target=self._run, name="vk-embed", daemon=True)
        self.thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._ending:
                raise VkcoreError(self._ending)
            self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)

    def _run(self) -> None:
        try:
            while self._take_jobs():
                if batch := self._scheduler.next_batch():
                    self._step(batch)
        except BaseException as error:
            self.failure = error
        with self._lock:
            self._ending = (
                f"The model has stopped: {cause_of(self.failure)}." if self.failure else "The model is closed."
            )
        while not self._inbox.empty():
            if job := self._inbox.get():
                self._scheduler.jobs.append(job)
        for job in self._scheduler.jobs:
            _end(job, VkcoreError(self._ending))
        self._model.close()

    def _take_jobs(self) -> bool:
        if not self._scheduler.jobs:
            self.stats.running = self.stats.waiting = 0
        while not self._scheduler.jobs or not self._inbox.empty():
            if (job := self._inbox.get()) is None:
                return False
            self._scheduler.jobs.append(job)
        return True

    def _step(self, batch: Batch) -> None:
        sequences = [job.sequences[index] for job, index in batch.places]
        self.stats.running, self.stats.waiting = len(sequences), sum(len(job.left) for job in self._scheduler.jobs)
        vectors = self._model(*self._inputs.padded(sequences, batch.rows, batch.length))
        self.stats.steps += 1
        self.stats.prompt_tokens += sum(map(len, sequences))
        for (job, index), vector in zip(batch.places, vectors, strict=False):
            job.vectors[index] = vector
        for job in {job for job, _ in batch.places if not job.left}:
            _end(job, None if np.isfinite(job.vectors).all() else VkcoreError(_NOT_FINITE))


def _end(job: Job, error: VkcoreError | None) -> None:
    with suppress(InvalidStateError):  # it was cancelled, or has ended
        if error:
            job.future.set_exception(error)
        else:
            job.future.set_result(job.vectors)
