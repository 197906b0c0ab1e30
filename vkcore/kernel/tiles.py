"""Sizes a tiled matrix product for tiles.glsl."""

from dataclasses import dataclass
from typing import NamedTuple

from vkcore.kernel.call import COUNTERS, Call
from vkcore.kernel.dispatch import Part

_MAX_DEPTH = 8192  # of one workgroup's share: some drivers end long loops silently
_SPLITS = (1, 2, 3, 4, 6, 8)


class TileShape(NamedTuple):
    rows: int
    cols: int
    depth: int
    subgroup_rows: int
    subgroup_cols: int


@dataclass(frozen=True)
class Tiling:
    groups: int
    workgroup: int
    part: Part


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


_MATRIX_SHAPES = (
    TileShape(128, 192, 64, 2, 4),
    TileShape(128, 128, 64, 2, 4),
    TileShape(128, 64, 64, 4, 2),
    TileShape(64, 64, 64, 2, 2),
    TileShape(32, 64, 64, 2, 2),
)


def _shared_bytes(shape: TileShape) -> int:
    return (shape.rows + shape.cols) * (shape.depth + 8) * 2 + 16


def _matrix_shape(call: Call, rows: int, cols: int, depth: int, batch: int) -> tuple[TileShape, int]:
    """The tile, and the number of shares of the depth, that should finish first."""
    features, shapes = call.features, list(_MATRIX_SHAPES)
    if features.matrix_size == 8:  # as many matrices a subgroup: more take minutes to compile
        shapes = [shape._replace(rows=shape.rows // 2, cols=shape.cols // 2, depth=32) for shape in shapes]

    def cost(shape: TileShape, splits: int) -> float:
        """Roughly microseconds. A step waits for its loads, then works; workgroups that run together share the wait."""
        area = shape.rows * shape.cols / (4 * features.matrix_size**2)
        groups = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols) * splits
        each = _ceil(groups, features.compute_units)
        waves = _ceil(each, features.shared_bytes // _shared_bytes(shape))
        steps = _ceil(depth, splits * shape.depth)
        summing = (splits > 1) * (2 + area * (0.4 + 0.05 * splits))
        return waves * (2 + 0.35 * steps) + each * area * (0.25 + 0.044 * steps) + summing

    fitting = [
        (shape, splits)
        for shape in shapes
        for splits in _SPLITS
        if _shared_bytes(shape) <= features.shared_bytes
        and shape.subgroup_rows * shape.subgroup_cols * features.subgroup_size <= features.max_workgroup
    ]
    return min(fitting, key=lambda choice: cost(*choice))


def tile(call: Call, rows: int, cols: int, depth: int, *, batch: int = 1, matrix_units: bool = False) -> Tiling:
    """Plan `batch` products of [rows, depth] by [cols, depth]. `matrix_units` says which flavour the shader is."""
    if matrix_units:
        shape, splits = _matrix_shape(call, rows, cols, depth, batch)
        workgroup = shape.subgroup_rows * shape.subgroup_cols * call.features.subgroup_size
        constants = {f"TILE_{name.upper()}": size for name, size in shape._asdict().items()}
        constants |= {"MATRIX": call.features.matrix_size, "TILE_RAGGED": depth % shape.depth != 0}
    else:
        shape, splits, workgroup, constants = TileShape(64, 64, 16, 0, 0), 1, 256, {}
    tiles = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols)
    splits = max(splits, _ceil(depth, _MAX_DEPTH) if not matrix_units else 1) if tiles <= COUNTERS else 1
    share = _ceil(_ceil(max(depth, 1), splits), shape.depth) * shape.depth
    splits = _ceil(max(depth, 1), share)
    constants |= {"TILE_SPLITS": splits, "TILE_WHOLE": rows % shape.rows == cols % shape.cols == 0}
    writes = {
        "partials": call.empty([tiles * splits, shape.rows, shape.cols], "float32") if splits > 1 else None,
        "counters": call.counters(tiles) if splits > 1 else None,
    }
    params = {"rows": rows, "cols": cols, "depth": depth, "share": share}
    return Tiling(tiles * splits, workgroup, Part(writes=writes, params=params, constants=constants))
