"""Places a graph's boxes in rows, top to bottom, with lanes between them for the edges that pass a row.

General layout libraries give each edge a node in every row that it passes, which a model's depth defeats: on a
3,000-op graph, dagre overflows its stack and Graphviz takes many seconds. Here a value's readers share one lane, and
an edge that would need a long one is left out, so the work grows with the number of edges.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean

_GAP, _SWEEPS = 16, 4
_PULL = 0.04  # How strongly boxes are drawn to the middle. Without it, a deep graph drifts sideways without end.
LONGEST_LANE = 40  # The most rows that an edge passes between one reader and the next.


@dataclass(eq=False)
class Box:
    width: float  # A lane, which only carries an edge past a row, has a width of 0.
    sources: list[Box] = field(default_factory=list)
    row: int = 0
    far_sources: list[Box] = field(default_factory=list)  # Those that no lane leads from.
    x: float = 0.0  # The position of its middle.


def place(boxes: list[Box]) -> list[list[Box]]:
    """Place `boxes`, which are listed sources first. Afterwards a box's sources are boxes or lanes one row up."""
    _assign_rows(boxes)
    rows: list[list[Box]] = [[] for _ in range(1 + max((box.row for box in boxes), default=0))]
    lanes: dict[Box, list[Box]] = {}  # One chain of lanes serves all the readers of a box.
    for box in sorted(boxes, key=lambda box: box.row):
        rows[box.row].append(box)
        sources, box.sources = box.sources, []
        for source in sources:
            chain = lanes.setdefault(source, [source])
            if box.row - 1 - chain[-1].row > LONGEST_LANE:
                box.far_sources.append(source)
                continue
            while chain[-1].row < box.row - 1:
                chain.append(Box(0, [chain[-1]], chain[-1].row + 1))
                rows[chain[-1].row].append(chain[-1])
            box.sources.append(chain[-1])
    everything = [box for row in rows for box in row]
    above, below = {box: box.sources for box in everything}, _readers(everything)
    for sweep in range(2 * _SWEEPS + 1):
        for row in reversed(rows) if sweep % 2 else rows:
            _arrange(row, below if sweep % 2 else above)
    left = min((box.x - box.width / 2 for box in everything), default=0.0)
    for box in everything:
        box.x -= left
    return rows


def _readers(boxes: list[Box]) -> dict[Box, list[Box]]:
    readers: dict[Box, list[Box]] = {box: [] for box in boxes}
    for box in boxes:
        for source in box.sources:
            readers[source].append(box)
    return readers


def _assign_rows(boxes: list[Box]) -> None:
    """Put each box in the first row that it can have, then move it down to just above its first reader."""
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
    readers = _readers(boxes)
    for box in reversed(boxes):
        if len(readers[box]) >= len(box.sources):
            box.row = min((reader.row - 1 for reader in readers[box]), default=box.row)


def _arrange(row: list[Box], neighbours: dict[Box, list[Box]]) -> None:
    """Move each box as near to the middle of its neighbours as it can get without overlapping another."""
    wanted = {box: (1 - _PULL) * fmean(other.x for other in neighbours[box] or [box]) for box in row}
    row.sort(key=wanted.__getitem__)
    offsets, edge = {}, 0.0
    for box in row:
        offsets[box], edge = edge + box.width / 2, edge + box.width + _GAP
    # Boxes that would overlap become a cluster, which moves as one.
    clusters: list[tuple[float, int]] = []  # The shift of each, and how many boxes it has.
    for box in row:
        shift, count = wanted[box] - offsets[box], 1
        while clusters and clusters[-1][0] > shift:
            other_shift, others = clusters.pop()
            shift, count = (shift * count + other_shift * others) / (count + others), count + others
        clusters.append((shift, count))
    for box, shift in zip(row, (shift for shift, count in clusters for _ in range(count)), strict=True):
        box.x = shift + offsets[box]
