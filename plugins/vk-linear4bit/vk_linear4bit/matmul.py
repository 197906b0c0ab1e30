"""The products of several rows with a packed weight, which read each weight once."""

import math

from vk_linear4bit.few_rows import multiply_few_rows
from vk_linear4bit.matvec import BLOCK
from vkcore.plugin import Call, Part, Shader, Tensor, tile, tuning

MATMUL, MATMUL_MATRIX, MATMUL_DIRECT = (Shader(__file__, name) for name in ("matmul", "matmul_matrix", "matmul_direct"))


def uses_matrix_units(call: Call, x: Tensor) -> bool:
    return bool(call.features.tile_matrix) and (call.exceeds_half or call.may_halve(x, 0))


def multiply_matrix(call: Call, x: Tensor, cols: int, parts: list[Part]) -> None:
    rows, features, on_matrix_units = math.prod(x.shape[:-1]), call.features, uses_matrix_units(call, x)
    parts = [*parts, call.product_input(x, on_matrix_units)]
    is_few = rows <= features.tuning.few_rows.most_matrices * features.matrix_size
    if on_matrix_units and is_few and features.fills_matrices and x.shape[-1] <= tuning.LONGEST_DOT_PRODUCT:
        multiply_few_rows(call, rows, cols, x.shape[-1] // BLOCK, parts)
        return
    if on_matrix_units and features.takes_direct_tiles:
        shader, tiling = MATMUL_DIRECT, tile(call, rows, cols, x.shape[-1], matrix_units=features.tuning.direct_tiles)
        tiling.part.constants["KNOWN_LAYOUT"] = features.known_layout
    else:
        shader = MATMUL_MATRIX if on_matrix_units else MATMUL
        tiling = tile(call, rows, cols, x.shape[-1], matrix_units=on_matrix_units)
    call.dispatch(shader, groups=tiling.groups, workgroup=tiling.workgroup, parts=[*parts, tiling.part])
