"""The ops that read packed weights: their names, the shapes of their results, and the nodes that they take.

Files of format version 1 have only the 4-bit ops, without the last two arguments. Their scales are float16.
"""

from collections.abc import Callable
from typing import Any

from vkcore.plugin import FLOATS, Bound, Node, PackedWeight, Tensor, WeightFormat

# There is an op for each width of code, so that a report shows how many layers have which.
LINEARS = {bits: f"vk.linear{bits}bit" for bits in (4, 5, 6, 8)}
EMBEDDINGS = {bits: f"vk.embedding{bits}bit" for bits in LINEARS}
LINEAR_ARGUMENTS = ("input", "packed", "scales", "bias", "table", "format")
EMBEDDING_ARGUMENTS = ("indices", "packed", "scales", "table", "format")
_CHUNK = 1 << 22  # weights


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
    arrays = (value and value.data for value in (node["packed"], node["scales"], node["table"]))
    weight = PackedWeight(WeightFormat.parse(node["format"]), *arrays)
    return bound(node["input"]).projected(weight) + bound(node["bias"])


def matrix_bound(node: Node, *_: Any) -> Bound:
    weight = PackedWeight.of_node(node)
    if weight is None:
        return Bound()
    step = max(1, _CHUNK // weight.shape[1])
    return Bound(max(float(weight.rows(slice(at, at + step)).peaks().max()) for at in range(0, weight.shape[0], step)))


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
