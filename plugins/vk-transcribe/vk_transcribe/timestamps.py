"""Cuts the tokens of one window into segments, at their timestamps."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    start: int  # in frames from the start of the window
    end: int
    tokens: list[int]


def split(tokens: list[int], first_timestamp: int, tick: int, window: int) -> tuple[list[Span], int]:
    """The whole segments, and how many of the window's frames they settle. The next window starts after those."""
    frames = {at: (token - first_timestamp) * tick for at, token in enumerate(tokens) if token >= first_timestamp}
    cuts = [at for at in frames if at - 1 in frames]
    if not cuts:
        return [Span(0, max(frames.values(), default=0) or window, tokens)], window
    # A lone timestamp at the end says that no speech follows. Otherwise the window's edge has cut a segment short.
    is_finished = len(tokens) - 1 in frames and cuts[-1] < len(tokens) - 1
    bounds = pairwise([0, *cuts, *[len(tokens)] * is_finished])
    spans = [Span(frames.get(start, 0), frames[stop - 1], tokens[start:stop]) for start, stop in bounds]
    return spans, window if is_finished else spans[-1].end or window
