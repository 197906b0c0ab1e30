"""Orders dispatches into levels: those of one level are free of hazards, and a barrier stands between levels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Storage, Tensor


class Access(NamedTuple):
    storage: Storage
    start: int
    end: int
    mode: str  # "read", "write", or "raise" for the atomic that reports a fault

    def conflicts(self, other: Access) -> bool:
        overlap = self.start < other.end and other.start < self.end
        return overlap and (self.mode != other.mode or self.mode == "write")


def accesses(dispatch: Dispatch, status: Tensor) -> Iterator[Access]:
    for mode, tensors in (("read", dispatch.reads), ("write", dispatch.writes)):
        for tensor in tensors:
            if tensor.storage.kind != "weight":
                yield Access(tensor.storage, *tensor.extent, mode)
    if dispatch.guarded:
        yield Access(status.storage, *status.extent, "read")
    if dispatch.fault:
        yield Access(status.storage, *status.extent, "raise")


def schedule(dispatches: list[Dispatch], status: Tensor) -> list[list[Dispatch]]:
    """The fewest levels, with each dispatch as late as it can be, so that results are not held long."""
    later: dict[Storage, dict[Access, int]] = {}  # each distinct access, with the greatest height that makes it
    levels: list[list[Dispatch]] = []
    for dispatch in reversed(dispatches):
        own = list(accesses(dispatch, status))
        height = 1 + max(
            (
                level
                for access in own
                for other, level in later.get(access.storage, {}).items()
                if access.conflicts(other)
            ),
            default=-1,
        )
        for access in own:
            known = later.setdefault(access.storage, {})
            known[access] = max(height, known.get(access, 0))
        if height == len(levels):
            levels.append([])
        levels[height].append(dispatch)
    return [level[::-1] for level in reversed(levels)]
