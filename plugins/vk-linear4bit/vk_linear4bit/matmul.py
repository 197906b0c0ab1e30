"""The products of several rows with a packed weight, which read each weight once."""

import math

from vk_linear4bit.matvec import BLOCK
from vkcore.plugin import Call, Part, Shader, Tensor, tile, tuning

FEW_ROWS, MATMUL, MATMUL_MATRIX, MATMUL_DIRECT = (
    Shader(__file__, name) for name in ("few_rows", "matmul", "matmul_matrix", "matmul_direct")
)


def uses_matrix_units(call: Call, x: Tensor) -> bool:
    return bool(call.features.matrix_size) and (call.exceeds_half or call.may_halve(x, 0))


def multiply_matrix(call: Call, x: Tensor, cols: int, parts: list[Part]) -> None:
    rows, features, on_matrix_units = math.prod(x.shape[:-1]), call.features, uses_matrix_units(call, x)
    if on_matrix_units and call.exceeds_half:
        parts = [*parts, Part(reads={"x": call.scaled_halves(x, call.norm)}, constants={"SCALED_ROWS": True})]
    else:
        dtype = "float16" if on_matrix_units else "float32" if call.norm else x.dtype
        parts = [*parts, Part(reads={"x": call.normalized(x, call.norm, dtype)})]
    is_few = rows <= features.tuning.few_rows.most_matrices * features.matrix_size
    # Where the layout is unknown the operands pass through shared memory, and on a GPU tiles are then faster.
    has_lanes = features.known_layout or features.matrix_size == features.subgroup_size == 8
    if on_matrix_units and is_few and has_lanes and x.shape[-1] <= tuning.LONGEST_DOT_PRODUCT:
        _multiply_few_rows(call, rows, cols, x.shape[-1] // BLOCK, parts)
        return
    if on_matrix_units and has_lanes and (features.known_layout or features.tuning.always_direct):
        shader, tiling = MATMUL_DIRECT, tile(call, rows, cols, x.shape[-1], matrix_units=features.tuning.direct_tiles)
        tiling.part.constants["KNOWN_LAYOUT"] = features.known_layout
    else:
        shader = MATMUL_MATRIX if on_matrix_units else MATMUL
        tiling = tile(call, rows, cols, x.shape[-1], matrix_units=on_matrix_units)
    call.dispatch(shader, groups=tiling.groups, workgroup=tiling.workgroup, parts=[*parts, tiling.part])


def _multiply_few_rows(call: Call, rows: int, cols: int, blocks: int, parts: list[Part]) -> None:
    features, tuned, size = call.features, call.features.tuning.few_rows, call.features.matrix_size
    doublings = (-(-2 * rows // size) - 1).bit_length()  # of half a matrix, until it holds the rows
    is_wide = cols >= 2 * size * tuned.wide_groups_per_unit[doublings] * features.compute_units
    across = 2 if is_wide else 1
    groups = -(-cols // (across * size))
    wanted = max(tuned.subgroups_per_unit[doublings] * features.compute_units // groups, tuned.fewest_subgroups)
    room = min(features.shared_bytes // (size**2 * (4 * across + 2)), features.max_workgroup // features.subgroup_size)
    subgroups = 1 << min(wanted, room, tuned.most_subgroups, -(-blocks // (size // 4))).bit_length() - 1
    call.dispatch(
        FEW_ROWS,
        groups=groups,
        workgroup=subgroups * features.subgroup_size,
        params={"rows": rows, "cols": cols},
        constants={"MATRIX": size, "BANDS": 1 << doublings, "ACROSS": across, "KNOWN_LAYOUT": features.known_layout},
        parts=parts,
    )
