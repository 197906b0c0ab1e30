"""Chooses each batch from the sequences of all requests. It needs no device."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

_BATCH_TOKENS = 16384  # enough to fill a large GPU; it bounds the memory, and how long a newcomer waits
_SHORTEST = 16
_SHORT = 64  # up to this length, padding costs less than another batch would


class Job:
    """One request. Its future gives a row for each sequence, and may be cancelled until then."""

    def __init__(self, sequences: Sequence[np.ndarray], dimensions: int) -> None:
        self.sequences, self.future = sequences, Future[np.ndarray]()
        self.vectors = np.empty((len(sequences), dimensions), np.float32)
        self.left = sorted(range(len(sequences)), key=self.length_of)  # those that are in no batch yet

    def length_of(self, index: int) -> int:
        return len(self.sequences[index])


@dataclass
class Batch:
    places: list[tuple[Job, int]]
    rows: int  # with padding, as is the length
    length: int


class Scheduler:
    """Requests take turns to set a batch's length, so that a large one holds nobody up. Others fill the spare rows."""

    def __init__(self, parallel: int, context: int) -> None:
        self._parallel, self._context = parallel, context
        self.jobs: deque[Job] = deque()

    def shape_for(self, longest: int) -> tuple[int, int]:
        """The most rows, and the length, of a batch whose longest sequence has this many tokens."""
        length = min(_rounded(max(longest, _SHORTEST)), self._context)
        return max(1, min(self._parallel, _BATCH_TOKENS // length)), length

    def next_batch(self) -> Batch | None:
        self.jobs = deque(job for job in self.jobs if job.left and not job.future.done())
        if not self.jobs:
            return None
        most, length = self.shape_for(self.jobs[0].length_of(self.jobs[0].left[-1]))
        least, places = length // 2 if length > _SHORT else 0, list[tuple[Job, int]]()
        for job in self.jobs:
            end = bisect_right(job.left, length, key=job.length_of)
            start = max(bisect_right(job.left, least, key=job.length_of), end - (most - len(places)))
            places += [(job, index) for index in job.left[start:end]]
            del job.left[start:end]
        self.jobs.rotate(-1)
        return Batch(places, min(_rounded(len(places)), most), length)


def _rounded(size: int) -> int:
    """Up to one of 1, 2, 3, 4, 6, 8, 12, 16 and so on. Each new shape needs a plan, so there should be few."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step
