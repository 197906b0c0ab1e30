"""The kernels that read packed weights. Each is one shader for every format, which it gets as constants."""

import math
from typing import Any

from vk_linear4bit.matmul import multiply_matrix, uses_matrix_units
from vk_linear4bit.matvec import multiply_rows
from vk_linear4bit.ops import layout
from vkcore.plugin import Call, Part, Shader, Tensor, packed_part, tuning

LOOKUP = Shader(__file__, "embedding")


def build_linear(
    call: Call,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    table: Tensor | None = None,
    text: Any = None,
) -> None:
    parts = linear_parts(call, packed, scales, bias, table, text)
    if takes_matvec(call, x):
        multiply_rows(call, x, packed.shape[0], layout(packed, scales, table, text)[0], table is not None, parts)
    else:
        multiply_matrix(call, x, packed.shape[0], parts)


def linear_parts(
    call: Call, packed: Tensor, scales: Tensor, bias: Tensor | None, table: Tensor | None, text: Any
) -> list[Part]:
    """The arguments that all the shaders of a linear layer share."""
    weight = packed_part(packed, scales, table and call.dense(table), *layout(packed, scales, table, text))
    return [weight, call.store_with_epilogue(), Part(reads={"bias": bias and call.dense(bias)})]


def takes_matvec(call: Call, x: Tensor) -> bool:
    tuned = call.features.tuning
    has_few_rows = call.features.known_layout and uses_matrix_units(call, x)
    most_rows = tuned.few_rows.fewest_rows - 1 if has_few_rows else tuned.packed_matvec.most_rows
    return math.prod(x.shape[:-1]) <= most_rows and x.shape[-1] <= tuning.LONGEST_PACKED_DOT_PRODUCT


def build_embedding(
    call: Call, indices: Tensor | None, packed: Tensor, scales: Tensor, table: Tensor | None = None, text: Any = None
) -> None:
    """Without indices, it unpacks the whole matrix."""
    y = call.output()
    call.dispatch(
        LOOKUP,
        threads=y.numel // 8,
        reads={"indices": indices and call.dense(indices)},
        writes={"y": y},
        params={"count": y.numel // 8, "rows": packed.shape[0]},
        parts=[packed_part(packed, scales, table and call.dense(table), *layout(packed, scales, table, text))],
        fault=f"index {{}} is out of range for an embedding of {packed.shape[0]} rows",
    )


def build_matrix(call: Call, packed: Tensor, scales: Tensor, table: Tensor | None, text: Any) -> None:
    build_embedding(call, None, packed, scales, table, text)
