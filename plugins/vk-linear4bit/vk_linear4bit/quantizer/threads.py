"""Spreads quantizing over PyTorch's number of threads. NumPy lets go of the interpreter's lock while it computes."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8  # more would only wait for memory and for the interpreter's lock
_AHEAD = 2  # results for each thread that may wait to be taken
_thread = threading.local()


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], is_large: Callable[[Item], bool] = lambda _: False
) -> Generator[Result, None, None]:
    """The results in order. Only a few are computed ahead, so that they take little memory.

    Inside `function`, this uses no further threads, unless the item is large: that runs in the caller's thread.
    """
    import torch

    threads = min(torch.get_num_threads(), _MAX_THREADS)
    if threads == 1 or len(items) == 1 or hasattr(_thread, "is_worker"):
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "is_worker", True))
    waiting: deque[tuple[Item, Future[Result] | None]] = deque()

    def take() -> Result:
        item, future = waiting.popleft()
        return future.result() if future else function(item)

    try:
        for item in items:
            waiting.append((item, None if is_large(item) else pool.submit(function, item)))
            if len(waiting) > _AHEAD * threads:
                yield take()
        while waiting:
            yield take()
    finally:
        pool.shutdown(cancel_futures=True)
