"""Sizes a tiled matrix product for tiles.glsl."""

from dataclasses import dataclass
from typing import NamedTuple

from vkcore.kernel.call import COUNTERS, Call
from vkcore.kernel.dispatch import Part

_MAX_DEPTH = 8192  # of one workgroup's share: some drivers end long loops silently
_MIN_SPLIT_DEPTH = 256  # below this, summing the shares costs more than sharing saves


class TileShape(NamedTuple):
    rows: int
    cols: int
    depth: int
    subgroup_rows: int
    subgroup_cols: int
    stages: int = 1


@dataclass(frozen=True)
class Tiling:
    groups: int
    workgroup: int
    part: Part


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _matrix_shape(call: Call, rows: int, cols: int, depth: int, batch: int) -> tuple[TileShape, int]:
    """The largest tile that still gives every compute unit work, and into how many shares to cut the depth."""
    units = call.features.compute_units
    shapes = [TileShape(128, 128, 64, 2, 4), TileShape(128, 64, 64, 4, 2), TileShape(64, 64, 64, 2, 2)]
    if call.features.matrix_size == 8:  # as many matrices a subgroup: more take minutes to compile
        shapes = [shape._replace(rows=shape.rows // 2, cols=shape.cols // 2, depth=32) for shape in shapes]
    shapes = [
        shape
        for shape in shapes
        if (shape.rows + shape.cols) * (shape.depth + 8) * 2 * shape.stages + 16 <= call.features.shared_bytes
        and shape.subgroup_rows * shape.subgroup_cols * call.features.subgroup_size <= call.features.max_workgroup
    ]
    for shape in shapes:
        tiles = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols)
        if tiles >= 0.9 * units and rows > shape.rows // 2:
            return shape, 1
    return shape, max(1, min(2 * units // max(tiles, 1), depth // _MIN_SPLIT_DEPTH))


def tile(call: Call, rows: int, cols: int, depth: int, *, batch: int = 1, matrix_units: bool = False) -> Tiling:
    """Plan `batch` products of [rows, depth] by [cols, depth]. `matrix_units` says which flavour the shader is."""
    if matrix_units:
        shape, splits = _matrix_shape(call, rows, cols, depth, batch)
        workgroup = shape.subgroup_rows * shape.subgroup_cols * call.features.subgroup_size
        constants = {f"TILE_{name.upper()}": size for name, size in shape._asdict().items()}
        constants["MATRIX"] = call.features.matrix_size
    else:
        shape, splits, workgroup, constants = TileShape(64, 64, 16, 0, 0), 1, 256, {}
    tiles = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols)
    splits = max(splits, _ceil(depth, _MAX_DEPTH) if not matrix_units else 1) if tiles <= COUNTERS else 1
    share = _ceil(_ceil(max(depth, 1), splits), shape.depth) * shape.depth
    splits = _ceil(max(depth, 1), share)
    writes = {
        "partials": call.empty([tiles * splits, shape.rows, shape.cols], "float32") if splits > 1 else None,
        "counters": call.counters(tiles) if splits > 1 else None,
    }
    params = {"rows": rows, "cols": cols, "depth": depth, "share": share}
    return Tiling(tiles * splits, workgroup, Part(writes=writes, params=params, constants=constants))
