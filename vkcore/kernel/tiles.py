"""Chooses the tiles of a matrix product, and gives the arguments of tiles.glsl or tiles_matrix.glsl."""

from dataclasses import dataclass
from functools import lru_cache

from vkcore.kernel import tuning
from vkcore.kernel.call import Call
from vkcore.kernel.dispatch import Part
from vkcore.kernel.dispatcher import COUNTERS
from vkcore.kernel.features import Features
from vkcore.kernel.tuning import TileShape


@dataclass(frozen=True)
class Tiling:
    """Pass `groups` and `workgroup` to `Call.dispatch`, and `part` among its parts."""

    groups: int
    workgroup: int
    part: Part


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _shared_bytes(shape: TileShape) -> int:
    """The shared memory that tiles_matrix.glsl needs: both operands as halves, each line padded by eight."""
    return (shape.rows + shape.cols) * (shape.depth + 8) * 2 + 16


@lru_cache(maxsize=1024)
def _matrix_shape(
    features: Features, tuned: tuning.Tiles, rows: int, cols: int, depth: int, batch: int
) -> tuple[TileShape, int]:
    """The tile that should be fastest, and how many workgroups should share the depth of each."""
    shapes, costs = list(tuned.shapes), tuned.costs
    if features.matrix_size == 8:
        shapes = [
            shape._replace(rows=shape.rows // 2, cols=shape.cols // 2, depth=tuned.small_matrix_depth)
            for shape in shapes
        ]

    def cost(shape: TileShape, splits: int) -> float:
        """The estimated time in microseconds. `TileCosts` explains each term."""
        area = shape.rows * shape.cols / (4 * features.matrix_size**2)
        groups = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols) * splits
        each = _ceil(groups, features.compute_units)
        waves = _ceil(each, features.shared_bytes // _shared_bytes(shape))
        steps = _ceil(depth, splits * shape.depth)
        summing = (splits > 1) * (costs.split + area * (costs.split_area + costs.split_area_share * splits))
        waiting = waves * (costs.wave + costs.wave_step * steps)
        return waiting + each * area * (costs.area + costs.area_step * steps) + summing

    fitting = [
        (shape, splits)
        for shape in shapes
        for splits in tuned.splits
        if _shared_bytes(shape) <= features.shared_bytes
        and shape.subgroup_rows * shape.subgroup_cols * features.subgroup_size <= features.max_workgroup
    ]
    return min(fitting, key=lambda choice: cost(*choice))


def tile(call: Call, rows: int, cols: int, depth: int, *, batch: int = 1, matrix_units: bool = False) -> Tiling:
    """Plan `batch` products of [rows, depth] by [cols, depth].

    Set `matrix_units` if the shader includes tiles_matrix.glsl rather than tiles.glsl.
    """
    if matrix_units:
        # Every tile's rows are a multiple of 16, so rounding up changes no choice, and lets nearby sizes share one.
        features = call.features
        shape, splits = _matrix_shape(features, features.tuning.tiles, _ceil(rows, 16) * 16, cols, depth, batch)
        workgroup = shape.subgroup_rows * shape.subgroup_cols * call.features.subgroup_size
        constants = {f"TILE_{name.upper()}": size for name, size in shape._asdict().items()}
        constants |= {"MATRIX": call.features.matrix_size, "TILE_RAGGED": depth % shape.depth != 0}
    else:
        shape, splits, workgroup, constants = tuning.PLAIN_TILE, 1, tuning.PLAIN_TILE_WORKGROUP, {}
    tiles = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols)
    splits = max(splits, _ceil(depth, tuning.LONGEST_TILE_DEPTH) if not matrix_units else 1) if tiles <= COUNTERS else 1
    share = _ceil(_ceil(max(depth, 1), splits), shape.depth) * shape.depth
    splits = _ceil(max(depth, 1), share)
    constants |= {"TILE_SPLITS": splits, "TILE_WHOLE": rows % shape.rows == cols % shape.cols == 0}
    writes = {
        "partials": call.empty([tiles * splits, shape.rows, shape.cols], "float32") if splits > 1 else None,
        "counters": call.counters(tiles) if splits > 1 else None,
    }
    params = {"rows": rows, "cols": cols, "depth": depth, "share": share}
    return Tiling(tiles * splits, workgroup, Part(writes=writes, params=params, constants=constants))
