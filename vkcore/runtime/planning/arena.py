"""Gives activations their places in the arena, sharing memory between those whose lifetimes do not meet."""

from __future__ import annotations

import bisect
from collections import defaultdict

from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Storage


def lifetimes(levels: list[list[Dispatch]]) -> dict[Storage, tuple[int, int]]:
    """The first and last level that touches each activation."""
    spans: dict[Storage, tuple[int, int]] = {}
    for number, level in enumerate(levels):
        for dispatch in level:
            for tensor in (*dispatch.reads, *dispatch.writes):
                if tensor.storage.kind == "arena":
                    spans[tensor.storage] = spans.get(tensor.storage, (number,))[0], number
    return spans


def place(spans: dict[Storage, tuple[int, int]], block_size: int, guard: int) -> dict[Storage, tuple[int, int]]:
    """(block, offset) for each storage, with `guard` spare bytes on both sides.

    Memory passes from one storage to another only across a level's end, so sharing never adds a barrier.
    """
    born, dying = defaultdict(list), defaultdict(list)
    for storage, (first, last) in spans.items():
        born[first].append(storage)
        dying[last].append(storage)
    blocks: list[list[tuple[int, int]]] = []  # the ranges in use, sorted
    places: dict[Storage, tuple[int, int]] = {}

    def footprint(storage: Storage) -> int:
        return -(-max(storage.size, 1) // 256) * 256 + 2 * guard

    for level in sorted(born.keys() | dying.keys()):
        for storage in sorted(born[level], key=lambda storage: -storage.size):
            size = footprint(storage)
            gaps = ((number, _first_gap(taken, size, block_size)) for number, taken in enumerate(blocks))
            block, start = next(((number, gap) for number, gap in gaps if gap >= 0), (len(blocks), 0))
            if block == len(blocks):
                blocks.append([])
            bisect.insort(blocks[block], (start, start + size))
            places[storage] = block, start + guard
        for storage in dying[level]:
            block, offset = places[storage]
            blocks[block].remove((offset - guard, offset - guard + footprint(storage)))
    return places


def _first_gap(taken: list[tuple[int, int]], size: int, limit: int) -> int:
    start = 0
    for first, end in taken:
        if first - start >= size:
            break
        start = end
    return start if start + size <= limit else -1
