"""Cuts a plan into pieces that are submitted one by one: a desktop resets a GPU that one submission holds for 2 s."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from vkcore.errors import VkcoreError
from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.features import Features


class Span(NamedTuple):
    """Some or all of the workgroups of one of a plan's steps."""

    step: int
    first: int
    groups: int


def cut(dispatches: Sequence[Dispatch], features: Features) -> list[list[Span]]:
    """The spans of each piece, in order. A dispatch is divided only if it is more than a piece by itself."""
    tuned, budget = features.tuning.pieces, _budget(features)
    pieces: list[list[Span]] = [[]]
    used = 0.0
    for number, dispatch in enumerate(dispatches):
        groups = dispatch.groups
        work = max(dispatch.flops, groups * dispatch.workgroup * tuned.thread_flops)
        if dispatch.flops and dispatch.shader.interface.has_matrices:
            work /= tuned.matrix_speedup
        share = groups if work <= budget else math.ceil(groups / math.ceil(work / budget))
        for first in range(0, groups, share):
            count = min(share, groups - first)
            if used + work * count / groups > budget and pieces[-1]:
                pieces.append([])
                used = 0.0
            pieces[-1].append(Span(number, first, count))
            used += work * count / groups
    return pieces


def _budget(features: Features) -> float:
    if not (chosen := os.environ.get("VKCORE_PIECE_GFLOP")):
        tuned = features.tuning.pieces
        return 1e9 * min(tuned.gflop_per_unit * features.compute_units, tuned.most_gflop)
    try:
        if (gflop := float(chosen)) >= 1e-9:
            return 1e9 * gflop
    except ValueError:
        pass
    raise VkcoreError(f"VKCORE_PIECE_GFLOP must be a positive number, not {chosen!r}.")
