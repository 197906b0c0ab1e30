"""The ops that read packed weights: their names, the shapes of their results, and the nodes that they take.

The plain ops were released first, and other plugins rely on their arguments. They have no table and no format: a
weight is `(code - 8) * scale`, with float16 scales for groups of 32, 64 or 128. The other ops take any format.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from vkcore.plugin import FLOATS, Bound, Node, PackedWeight, Tensor, WeightFormat

# There is an op for each width of code, so that a report shows how many layers have which.
LINEARS = {4: "vk.linear4bit/general"} | {bits: f"vk.linear{bits}bit" for bits in (5, 6, 8)}
EMBEDDINGS = {4: "vk.embedding4bit/general"} | {bits: f"vk.embedding{bits}bit" for bits in (5, 6, 8)}
PLAIN_LINEAR, PLAIN_EMBEDDING = "vk.linear4bit", "vk.embedding4bit"
PLAIN_FORMATS = frozenset(WeightFormat(4, size, zero=8) for size in (32, 64, 128))
LINEAR_ARGUMENTS: dict[str, tuple[str, ...]] = {PLAIN_LINEAR: ("input", "packed", "scales", "bias")}
LINEAR_ARGUMENTS |= dict.fromkeys(LINEARS.values(), (*LINEAR_ARGUMENTS[PLAIN_LINEAR], "table", "format"))
EMBEDDING_ARGUMENTS: dict[str, tuple[str, ...]] = {PLAIN_EMBEDDING: ("indices", "packed", "scales")}
EMBEDDING_ARGUMENTS |= dict.fromkeys(EMBEDDINGS.values(), (*EMBEDDING_ARGUMENTS[PLAIN_EMBEDDING], "table", "format"))


def layout(packed: Tensor, scales: Tensor, table: Tensor | None, text: Any) -> tuple[WeightFormat, int]:
    """The weight's format and its number of columns. Raises ValueError if the arguments do not fit together."""
    dtypes = packed.dtype, scales.dtype, table.dtype if table else "float32"
    if dtypes != ("uint8", "float16" if text is None else "uint8", "float32") or not packed.rank == scales.rank == 2:
        raise ValueError("the packed weight and its scales do not fit together")
    rows, length = scales.shape
    if text is None:
        format, length = WeightFormat(4, 2 * packed.shape[1] // max(length, 1), zero=8).checked(), 2 * length
    else:
        format = WeightFormat.parse(text)
    return format, format.depth_of(packed.shape, (rows, length), table.shape if table else None)


def linear_shape(
    x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, table: Tensor | None = None, format: Any = None
) -> tuple[int, ...]:
    if x.shape[-1] != layout(packed, scales, table, format)[1] or (bias and bias.shape != packed.shape[:1]):
        raise ValueError(f"an input of shape {list(x.shape)}, or the bias, does not fit the weight")
    return (*x.shape[:-1], packed.shape[0])


def embedding_shape(
    indices: Tensor, packed: Tensor, scales: Tensor, table: Tensor | None = None, format: Any = None
) -> tuple[int, ...]:
    return (*indices.shape, layout(packed, scales, table, format)[1])


def matrix_shape(packed: Tensor, scales: Tensor, table: Tensor | None, format: Any) -> tuple[int, ...]:
    return packed.shape[0], layout(packed, scales, table, format)[1]


def linear_bound(node: Node, bound: Callable[[Any], Bound]) -> Bound:
    packed, scales, table = node["packed"], node["scales"], node.named.get("table")
    format = layout(packed, scales, table, node.named.get("format"))[0]
    weight = PackedWeight(format, packed.data, np.ascontiguousarray(scales.data).view(np.uint8), table and table.data)
    return bound(node["input"]).projected(weight) + bound(node["bias"])


def matrix_bound(node: Node, *_: Any) -> Bound:
    weight = PackedWeight.of_node(node)
    return Bound(weight.peak()) if weight else Bound()


def accepts_linear(node: Node) -> str | None:
    x, packed, bias = node["input"], node["packed"], node["bias"]
    if any(
        value.dtype not in FLOATS for value in (x, node.output, bias or x, node.norm.weight or x if node.norm else x)
    ):
        return "its input, bias and result must be floats"
    return "its bias is not one number for each row" if bias and bias.shape != packed.shape[:1] else None


def accepts_embedding(node: Node) -> str | None:
    return accepts_matrix(node) if node["indices"].dtype in ("int64", "int32") else "it takes int64 or int32 indices"


def accepts_matrix(node: Node) -> str | None:
    return None if node.output.dtype in FLOATS else "it gives floats"
