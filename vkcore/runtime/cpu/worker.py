"""The process that runs PyTorch's ops for `isolation`, and the messages between the two."""

import os
import pickle
import queue
import threading
from typing import IO, Any

import numpy as np

from vkcore.errors import first_line


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A broadcast array travels without its repeats, which may not fit in memory."""
        if not isinstance(item, np.ndarray) or item.flags.c_contiguous or all(item.strides):
            return NotImplemented
        distinct = item[tuple(slice(None if stride else 1) for stride in item.strides)]
        return np.broadcast_to, (distinct.copy(), item.shape)


def send(pipe: IO[bytes], message: Any) -> None:
    _Pickler(pipe, protocol=5).dump(message)
    pipe.flush()


def _listen(pipe: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    """Ends the process as soon as its parent is gone, even in the middle of an op."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _answer(name: str, args: tuple[Any, ...], settings: Any) -> Any:
    from vkcore.program import aten

    try:
        op = aten.lookup(name)
        settings.adopt()
        return aten.run(op, args), aten.Settings.for_op(op)
    except Exception as error:
        return first_line(error)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # stdout carries the replies, and libraries may print
    # On Windows, a library that is being loaded looks at stdin, which waits for as long as a thread is reading it.
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    import vkcore.program.aten  # noqa: F401  (it takes seconds, so it does not wait for the first op)

    while True:
        send(replies, _answer(*requests.get()))


if __name__ == "__main__":
    _serve()
