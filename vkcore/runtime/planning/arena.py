"""Gives activations their places in the arena. Those whose lifetimes do not meet share memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import NamedTuple

from vkcore.kernel.tensor import Storage
from vkcore.runtime.planning.templates import Step

Lifetimes = dict[Storage, tuple[int, int]]


class Placement(NamedTuple):
    places: dict[Storage, tuple[int, int]]  # the number of each storage's block, and its offset there
    sizes: list[int]  # of the blocks


def lifetimes(levels: list[list[Step]]) -> Lifetimes:
    """The first and last level that touches each activation."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for number, level in enumerate(levels):
        for template, storages, _ in level:
            for at in template.activations:
                first.setdefault(storages[at], number)
                last[storages[at]] = number
    return dict(zip(first, zip(first.values(), last.values(), strict=True), strict=True))


def place(spans: Lifetimes, block_size: int, guard: int) -> Placement:
    """Place each storage with `guard` spare bytes on both sides, in blocks of at most `block_size` where it fits one.

    Memory passes from one storage to another only across a level's end, so sharing never adds a barrier.
    """
    blocks: list[list[tuple[int, int]]] = []  # the (start, end) of each range in use, in order
    places: dict[Storage, tuple[int, int]] = {}
    sizes: list[int] = []
    ending: dict[int, list[tuple[list[tuple[int, int]], tuple[int, int]]]] = defaultdict(list)  # by last level
    level = 0
    for storage, (first, last) in sorted(spans.items(), key=lambda item: (item[1][0], -item[0].size)):
        while level < first:
            for taken, span in ending.pop(level, ()):
                taken.remove(span)
            level += 1
        size = -(-(storage.size or 1) // 256) * 256 + 2 * guard
        for block, taken in enumerate(blocks):  # noqa: B007  (the loop finds the block)
            if (start := _first_gap(taken, size, block_size)) >= 0:
                break
        else:
            block, taken, start = len(blocks), [], 0
            blocks.append(taken)
            sizes.append(0)
        bisect.insort(taken, span := (start, start + size))
        ending[last].append((taken, span))
        places[storage] = block, start + guard
        if start + size > sizes[block]:
            sizes[block] = start + size
    return Placement(places, sizes)


def _first_gap(taken: list[tuple[int, int]], size: int, limit: int) -> int:
    start = 0
    for first, end in taken:
        if first - start >= size:
            break
        start = end
    return start if start + size <= limit else -1
