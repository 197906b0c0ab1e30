"""Hands out ranges of larger buffers, since drivers allocate slowly and allow only a few thousand allocations."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.heaps import Home
from vkcore.runtime.vulkan.memory import Buffer, aligned


class Range(NamedTuple):
    buffer: Buffer
    start: int
    end: int


class Pool:
    """It is not safe for threads: its owner holds a lock."""

    def __init__(self, device: Device, block_bytes: int, home: Home) -> None:
        self._device, self._block_bytes, self._home = device, block_bytes, home
        self._gaps: dict[Buffer, list[tuple[int, int]]] = {}  # the free (start, end) of each block, in order

    def take(self, size: int) -> Range:
        size = aligned(size)
        for block, gaps in self._gaps.items():
            for index, (start, end) in enumerate(gaps):
                if end - start >= size:
                    gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                    return Range(block, start, start + size)
        self.release_unused()
        block = Buffer(
            self._device, max(size, min(self._block_bytes, self._device.physical.max_allocation)), self._home
        )
        self._gaps[block] = [(size, block.size)] if block.size > size else []
        return Range(block, 0, size)

    def give_back(self, taken: Range) -> None:
        """The device must be done with the range. One wholly free block is kept, as the next `take` may want it."""
        block, start, end = taken
        if (gaps := self._gaps.get(block)) is None:  # the pool was closed
            return
        first = last = bisect.bisect(gaps, (start, end))
        if first and gaps[first - 1][1] == start:
            first, start = first - 1, gaps[first - 1][0]
        if last < len(gaps) and gaps[last][0] == end:
            last, end = last + 1, gaps[last][1]
        if end - start == block.size:
            self.release_unused()
        gaps[first:last] = [(start, end)]

    def release_unused(self) -> None:
        for block in [block for block, gaps in self._gaps.items() if gaps == [(0, block.size)]]:
            del self._gaps[block]
            block.close()

    def close(self) -> None:
        while self._gaps:
            self._gaps.popitem()[0].close()
