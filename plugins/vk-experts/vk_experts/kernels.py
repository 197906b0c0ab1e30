"""Chooses the kernel for a product of the experts, and gives it the weight."""

from typing import Any

from vk_experts.grouped import multiply_groups, uses_matrix_units
from vk_experts.matvec import multiply_pairs
from vk_experts.ops import BLOCK, Product
from vkcore.plugin import Call, Part, Shader, Tensor, WeightFormat, packed_part, tuning

ROW_GROUPS = Shader(__file__, "row_groups")


def build_linear(call: Call, *args: Any) -> None:
    product = Product(*args)
    if not product.pairs:
        call.output()
        return
    tuned = call.features.tuning.grouped
    each = tuned.most_ungrouped_pairs if uses_matrix_units(call, product) else tuned.most_ungrouped_plain_pairs
    is_few = product.pairs <= max(each * product.experts, product.fan, product.summed)  # One token is always few.
    is_short = product.summed * product.depth <= tuning.LONGEST_PACKED_DOT_PRODUCT
    (multiply_pairs if is_few and is_short else multiply_groups)(call, product, _weight_parts(call, product))


def _weight_parts(call: Call, product: Product) -> list[Part]:
    """The arguments of rows.glsl."""
    weight, table = call.dense(product.weight), product.table and call.dense(product.table)
    if product.scales:
        part = packed_part(weight, call.dense(product.scales), table, WeightFormat.parse(product.format), product.depth)
    else:
        reads = {"packed": weight, "scales": None, "table": None}
        part = Part(reads=reads, constants={"BLOCKS": product.depth // BLOCK})
    constants = {"FAN": product.fan, "PAIRS_HALVES": bool(product.halves)}
    return [part, Part(reads={"bias": product.bias and call.dense(product.bias)}, constants=constants)]


def build_row_groups(call: Call, ends: Tensor, rows: Tensor) -> list[Tensor]:
    chosen, shares = call.output(0), call.output(1)
    call.dispatch(
        ROW_GROUPS,
        threads=chosen.numel,
        reads={"ends": call.dense(ends)},
        writes={"chosen": chosen, "shares": shares},
        params={"rows": chosen.numel, "groups": ends.numel},
    )
    return [chosen, shares]
