"""The product for many tokens. The pairs are sorted into tiles that each have one expert, and then multiplied."""

from dataclasses import replace

from vk_experts.ops import Product, choice_fault
from vkcore.plugin import Call, Part, Shader, tile, tuning

GROUP, SUM_SHARES = Shader(__file__, "group"), Shader(__file__, "sum_shares")
PLAIN, PLAIN_FLOAT, MATRIX, MATRIX_FLOAT, DIRECT = (
    Shader(__file__, f"grouped_{name}") for name in ("plain", "plain_float", "matrix", "matrix_float", "direct")
)
_SORTING_WORKGROUP = 256  # Every device allows this size.
_HEADER_WORDS = 2  # A tile's number of pairs, and its expert.


def multiply_groups(call: Call, product: Product, weight: list[Part]) -> None:
    shader, choice = _choose_kernel(call, product)
    rows = _tile_rows(call, product, choice)
    # Each expert that is used may leave one tile partly empty.
    count = (product.pairs + min(product.experts, product.pairs) * (rows - 1)) // rows
    tiles = call.empty([count, _HEADER_WORDS + rows], "int32")
    call.dispatch(
        GROUP,
        groups=product.experts,
        workgroup=_sorting_workgroup(call, product.pairs),
        reads={"chosen": call.dense(product.chosen)},
        writes={"tiles": tiles},
        params={"pairs": product.pairs, "tile_count": count},
        constants={"EXPERTS": product.experts, "TILE_ROWS": rows},
        fault=choice_fault(product),
    )
    tiling = tile(call, rows, product.cols, product.depth, batch=count, matrix_units=choice or False)
    constants = {"TILE_WHOLE": False} | ({"KNOWN_LAYOUT": call.features.known_layout} if shader is DIRECT else {})
    results = call.empty([product.pairs, product.cols], "float32") if product.shares else None
    call.dispatch(
        shader,
        groups=tiling.groups,
        workgroup=tiling.workgroup,
        reads={"tiles": tiles},
        constants=constants,
        parts=[
            *weight,
            tiling.part,
            call.product_input(product.x, choice is not None),
            call.store_in(results) if results else call.store_with_epilogue(),
        ],
    )
    if results and product.shares:
        tokens = product.pairs // product.summed
        call.dispatch(
            SUM_SHARES,
            threads=tokens * -(-product.cols // 4),
            reads={"x": results, "shares": call.dense(product.shares)},
            params={"tokens": tokens, "cols": product.cols},
            constants={"SUMMED": product.summed, "ALIGNED": product.cols % 4 == 0},
            parts=[call.store_with_epilogue()],
        )


def _sorting_workgroup(call: Call, pairs: int) -> int:
    """There are only two sizes, so that prompts of all lengths need few pipelines."""
    most = min(call.features.tuning.grouped.most_sorting_workgroup, call.features.max_workgroup)
    return most if pairs >= most else _SORTING_WORKGROUP


def uses_matrix_units(call: Call, product: Product) -> bool:
    has_halves = call.exceeds_half or call.may_halve(product.x, 0)
    return bool(call.features.tile_matrix and has_halves and (product.scales or product.weight.dtype == "float16"))


def _choose_kernel(call: Call, product: Product) -> tuple[Shader, tuning.Tiles | None]:
    """The shader, and the one tile that it is to use if it runs on matrix units."""
    features, tuned = call.features, call.features.tuning.grouped
    if not uses_matrix_units(call, product):
        return PLAIN if product.scales else PLAIN_FLOAT, None
    if product.scales and features.takes_direct_tiles:
        shader, kind, shapes = DIRECT, features.tuning.direct_tiles, tuned.direct_shapes
    else:
        shader, kind, shapes = MATRIX if product.scales else MATRIX_FLOAT, features.tuning.tiles, tuned.shapes
    wanted = tuned.tile_margin * product.pairs / product.experts
    shape = next((shape for shape in shapes if shape.rows >= wanted), shapes[-1])
    return shader, replace(kind, shapes=(shape,), splits=(1,))


def _tile_rows(call: Call, product: Product, choice: tuning.Tiles | None) -> int:
    """`tile` may shrink the chosen tile to suit the device's matrices."""
    if choice is None:
        return tuning.PLAIN_TILE.rows
    return int(tile(call, 1, product.cols, product.depth, matrix_units=choice).part.constants["TILE_ROWS"])
