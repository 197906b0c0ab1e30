"""Cuts prompts into chunks of a few lengths, so that a program needs a plan and pipelines for those lengths only."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

_STEP = 64  # lengths double up to this, and then grow by it


class Chunk(NamedTuple):
    start: int
    tokens: int  # how many of the prompt's tokens it holds
    rows: int  # the length of the call, with its padding


def usual_lengths(longest: int) -> list[int]:
    doubling = (1 << power for power in range(_STEP.bit_length() - 1))
    return [*(length for length in doubling if length < longest), *range(_STEP, longest, _STEP), longest]


def cut(count: int, lengths: list[int], pads: bool) -> list[Chunk]:
    """Chunks that hold `count` tokens, each with one of the ascending `lengths` as its number of rows.

    With padding, the last chunk takes the next length up. Without it, the remainder is cut into ever shorter chunks.
    """
    chunks, start = [], 0
    while left := min(count - start, lengths[-1]):
        rows = lengths[bisect_left(lengths, left) if pads else bisect_right(lengths, left) - 1]
        chunks.append(Chunk(start, min(left, rows), rows))
        start += chunks[-1].tokens
    return chunks
