"""Chooses the tiles of a matrix product, and gives the arguments of tiles.glsl or tiles_matrix.glsl."""

from dataclasses import dataclass
from functools import lru_cache

from vkcore.kernel import tuning
from vkcore.kernel.call import Call
from vkcore.kernel.dispatch import Part
from vkcore.kernel.dispatcher import COUNTERS
from vkcore.kernel.features import Features
from vkcore.kernel.tuning import TileShape

_LONGEST_FETCH = 32  # The largest B_SPAN of tiles_matrix.glsl. A tile's depth is a multiple of it.


@dataclass(frozen=True)
class Tiling:
    """Pass `groups` and `workgroup` to `Call.dispatch`, and `part` among its parts."""

    groups: int
    workgroup: int
    part: Part


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _staged_lines(shape: TileShape, tuned: tuning.Tiles) -> int:
    return shape.rows + shape.cols * tuned.stages_columns


def _shared_bytes(shape: TileShape, tuned: tuning.Tiles, matrix: int) -> int:
    """A bound on the shared memory of tiles_sums.glsl: the operands as padded halves, and later a band of sums."""
    operands = _staged_lines(shape, tuned) * (shape.depth + 8) * 2
    return max(operands, shape.subgroup_rows * matrix * (shape.cols + 4 * shape.subgroup_cols) * 4) + 16


@lru_cache(maxsize=1024)
def _matrix_shape(
    features: Features, tuned: tuning.Tiles, rows: int, cols: int, depth: int, batch: int
) -> tuple[TileShape, int]:
    """The tile that should be fastest, and how many workgroups should share the depth of each."""
    assert features.tile_matrix
    shapes, costs, (matrix, matrix_cols, _) = list(tuned.shapes), tuned.costs, features.tile_matrix
    if matrix == 8:  # A tile keeps its number of matrices, since larger ones take minutes to compile.
        shapes = [TileShape(r // 2, c // 2, max(d // 2, _LONGEST_FETCH), *grid) for r, c, d, *grid in shapes]

    def cost(shape: TileShape, splits: int) -> float:
        """The estimated time in microseconds. `TileCosts` explains each term."""
        area, strips = shape.rows * shape.cols / (2 * matrix) ** 2, _staged_lines(shape, tuned) / (2 * matrix)
        groups = batch * _ceil(rows, shape.rows) * _ceil(cols, shape.cols) * splits
        each, steps = _ceil(groups, features.compute_units), _ceil(depth, splits * shape.depth)
        resident = min(
            features.shared_bytes // _shared_bytes(shape, tuned, matrix),
            max(tuned.resident_sums // (shape.rows * shape.cols), 1),
        )
        waiting = _ceil(each, resident) * (costs.wave + costs.wave_step * steps)
        parts = steps * shape.depth / matrix
        working = area * costs.area + (area * costs.area_part + strips * costs.strip_part) * parts
        summing = (splits > 1) * (costs.split + area * (costs.split_area + costs.split_area_share * splits))
        return waiting + each * working + summing

    fitting = [
        (shape, splits)
        for shape in shapes
        for splits in tuned.splits
        if _shared_bytes(shape, tuned, matrix) <= features.shared_bytes
        and shape.subgroup_rows * shape.subgroup_cols * features.subgroup_size <= features.max_workgroup
        and shape.cols % (shape.subgroup_cols * matrix_cols) == 0
    ]
    return min(fitting, key=lambda choice: cost(*choice))


def tile(
    call: Call, rows: int, cols: int, depth: int, *, batch: int = 1, matrix_units: bool | tuning.Tiles = False
) -> Tiling:
    """Plan `batch` products of [rows, depth] by [cols, depth].

    Set `matrix_units` if the shader includes tiles_matrix.glsl rather than tiles.glsl, which needs
    `features.tile_matrix`. A shader with its own loop over tiles_sums.glsl sets it to the `Tiles` to choose from.
    """
    if matrix_units:
        tuned = matrix_units if isinstance(matrix_units, tuning.Tiles) else call.features.tuning.tiles
        # Every tile's rows are a multiple of 16, so rounding up changes no choice, and lets nearby sizes share one.
        shape, splits = _matrix_shape(call.features, tuned, _ceil(rows, 16) * 16, cols, depth, batch)
        workgroup = shape.subgroup_rows * shape.subgroup_cols * call.features.subgroup_size
        constants = {f"TILE_{name.upper()}": size for name, size in shape._asdict().items()}
        constants |= zip(("MATRIX", "VK_MATRIX_COLS", "VK_MATRIX_DEPTH"), call.features.tile_matrix or (), strict=True)
        constants["TILE_RAGGED"] = depth % shape.depth != 0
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
    flops = 2 * tiles * shape.rows * shape.cols * depth
    return Tiling(tiles * splits, workgroup, Part(writes=writes, params=params, constants=constants, flops=flops))
