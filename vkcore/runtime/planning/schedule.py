"""Orders dispatches into levels. Those of one level may run together, and a barrier stands between levels."""

from __future__ import annotations

from vkcore.kernel.tensor import Storage
from vkcore.runtime.planning.templates import Step


def schedule(steps: list[Step], status: Storage) -> list[list[Step]]:
    """The fewest levels, with each dispatch as late as it can be, so that results are not held long.

    It works from the end, where a dispatch's height counts the levels after its own. Two dispatches conflict if one
    writes a storage that the other uses. Raising a fault is atomic, so it conflicts only with reading the status.
    """
    written: dict[Storage, int] = {}  # the greatest height at which each storage is written
    used: dict[Storage, int] = {}  # and at which it is read or written
    levels: list[list[Step]] = []
    for step in reversed(steps):
        template, storages, _ = step
        reads, writes = [storages[at] for at in template.reads], [storages[at] for at in template.writes]
        dispatch, above = template.dispatch, -1
        if dispatch.guarded:
            reads.append(status)
        for storage in reads:
            if storage in written and written[storage] > above:
                above = written[storage]
        for storage in (*writes, status) if dispatch.fault else writes:
            if storage in used and used[storage] > above:
                above = used[storage]
        height = above + 1
        for storage in reads:
            if used.get(storage, -1) < height:
                used[storage] = height
        for storage in writes:
            written[storage] = used[storage] = height
        if dispatch.fault:
            written[status] = max(height, written.get(status, 0))
        if height == len(levels):
            levels.append([])
        levels[height].append(step)
    return [level[::-1] for level in reversed(levels)]
