"""Notices that a weight has changed, without reading all of it on every call.

PyTorch counts the writes to a tensor, but not those made through `.data` or NumPy. A sample of the elements catches
most of these.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vkcore.program.arrays import digest_of, from_torch

WHOLLY_COMPARED = 1024  # a weight with at most this many elements is its own sample
SAMPLE_SIZE = 64


class _Watched:
    def __init__(self, weight: torch.Tensor) -> None:
        # Holding the memory keeps another tensor from taking its address.
        self._held, array = weight.detach(), from_torch(weight)
        self._has_version = not weight.is_inference()
        self.digest = digest_of(array)
        self._array, self._index = _sample_of(array if weight.is_cpu else np.empty(0))
        self._stamp = self._stamp_of(weight)

    def looks_the_same(self, weight: torch.Tensor) -> bool:
        return self._stamp_of(weight) == self._stamp

    def _stamp_of(self, weight: torch.Tensor) -> tuple[int, int, bytes]:
        version = weight._version if self._has_version and not weight.is_inference() else -1
        return weight.data_ptr(), version, self._array[self._index].tobytes()


def _sample_of(array: np.ndarray) -> tuple[np.ndarray, Any]:
    """A view of the array, and the index that picks the sample from it."""
    if array.size <= WHOLLY_COMPARED:
        return array, ...
    step = (array.size - 1) // SAMPLE_SIZE
    step -= 1 - step % 2  # an even step would often meet the same few columns again and again
    if array.flags.c_contiguous:
        return array.reshape(-1), slice(None, None, step)
    return array, np.unravel_index(range(0, array.size, step), array.shape)


class WeightWatch:
    def __init__(self, weights: Mapping[int, torch.Tensor], hashes_always: bool) -> None:
        """`weights` are some of a call's arguments, by position."""
        self._watched = {index: _Watched(weight) for index, weight in weights.items()}
        self._hashes_always = hashes_always

    def changed(self, args: Sequence[Any]) -> list[int]:
        """A weight that may have changed is hashed, so that writing the same values again counts as no change."""
        doubtful = {
            index: _Watched(args[index])
            for index, watched in self._watched.items()
            if self._hashes_always or not watched.looks_the_same(args[index])
        }
        changed = [index for index, now in doubtful.items() if now.digest != self._watched[index].digest]
        if not changed:  # A change is reported until a new watch is made, so Ctrl-C cannot lose it.
            self._watched |= doubtful
        return changed
