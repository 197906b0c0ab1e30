"""The ops for the experts' products: their arguments, the shapes of their results, and the nodes that they take.

A pair is one token's use of one expert, and `chosen` has each pair's expert. All the experts' matrices lie end to end
in one weight, and their biases in one vector. `input` has a row for each pair, or for each run of neighbouring pairs.

The result has a row for each pair. With `shares`, which has a factor for each pair, it has the weighted sum of each
`summed` pairs. With `halves`, its columns alternate between the two halves of an expert's rows, for a paired epilogue.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from vkcore.plugin import FLOATS, Bound, Node, PackedWeight, Tensor, WeightFormat

LINEAR, PACKED_LINEAR, ROW_GROUPS = "vk.expert_linear", "vk.expert_linear/packed", "vk.row_groups"
LINEAR_ARGUMENTS = ("input", "chosen", "weight", "bias", "shares", "experts", "summed", "halves")
PACKED_ARGUMENTS = (*LINEAR_ARGUMENTS, "scales", "table", "format")
BLOCK = 32  # The shaders read this many weights of a row at once.
MOST_EXPERTS = 1024  # They keep a few numbers for each in shared memory.
INDEX_DTYPES = ("int32", "int64")


class Product(NamedTuple):
    """The arguments of either op. `weight` holds the codes if there is a `format`."""

    x: Tensor
    chosen: Tensor
    weight: Tensor
    bias: Tensor | None
    shares: Tensor | None
    experts: int
    summed: int
    halves: bool
    scales: Tensor | None = None
    table: Tensor | None = None
    format: Any = None

    @property
    def cols(self) -> int:
        return self.weight.shape[0] // self.experts

    @property
    def depth(self) -> int:
        return self.x.shape[-1]

    @property
    def pairs(self) -> int:
        return self.chosen.numel

    @property
    def fan(self) -> int:
        """How many pairs read each row of x."""
        return self.pairs * self.depth // self.x.numel if self.x.numel else 1


def linear_shape(*args: Any) -> tuple[int, ...]:
    product = Product(*args)
    x, chosen, weight, bias, shares, experts, summed, halves, scales, table, format = product
    if not all(type(count) is int and 0 < count <= MOST_EXPERTS for count in (experts, summed)):
        raise ValueError(f"it takes 1 to {MOST_EXPERTS} experts")
    if weight.rank != 2 or not weight.numel or weight.shape[0] % experts or (halves and product.cols % 2):
        raise ValueError(f"a weight of shape {list(weight.shape)} does not hold {experts} experts")
    depth = weight.shape[1]
    if scales or format is not None:
        depth = WeightFormat.parse(format).depth_of(
            weight.shape, scales.shape if scales else (), table.shape if table else None
        )
    if not x.rank or product.depth != depth or depth % BLOCK or (bias and bias.shape != weight.shape[:1]):
        raise ValueError(f"an input of shape {list(x.shape)}, or the bias, does not fit the weight")
    if not product.fan or x.numel * product.fan != product.pairs * depth:
        raise ValueError(f"an input of shape {list(x.shape)} does not fit {product.pairs} choices of an expert")
    if (shares.numel != product.pairs or product.pairs % summed) if shares else summed != 1:
        raise ValueError("the shares do not fit the choices")
    return (product.pairs // summed, product.cols) if shares else (*chosen.shape, product.cols)


def linear_bound(node: Node, bound: Callable[[Any], Bound]) -> Bound:
    """A product with all the experts' rows bounds that with any one's. Nothing is known of a sum with shares."""
    weight, scales, table = node["weight"], node.named.get("scales"), node.named.get("table")
    if node["shares"] or not all(value is None or value.is_constant for value in (weight, scales, table)):
        return Bound()
    if scales:
        weight = PackedWeight(WeightFormat.parse(node["format"]), weight.data, scales.data, table and table.data)
    return bound(node["input"]).projected(weight) + bound(node["bias"])


def accepts_linear(node: Node) -> str | None:
    floats = [node["input"], node["bias"], node["shares"], node.output, node.norm and node.norm.weight]
    if node.op == LINEAR:
        floats.append(node["weight"])
    elif {node["weight"].dtype, node["scales"].dtype} != {"uint8"} or (
        node["table"] and node["table"].dtype != "float32"
    ):
        return "its packed weight must be bytes, with a table of float32"
    if any(value and value.dtype not in FLOATS for value in floats) or node["chosen"].dtype not in INDEX_DTYPES:
        return "it takes floats, and int32 or int64 choices"
    return "it cannot both apply a norm and sum over experts" if node.norm and node["summed"] != 1 else None


def row_groups_shapes(ends: Tensor, rows: Tensor) -> list[tuple[int, ...]]:
    if ends.rank != 1 or not ends.numel or rows.rank != 2:
        raise ValueError("it takes a vector of the groups' ends, and a matrix")
    return [rows.shape[:1]] * 2


def accepts_row_groups(node: Node) -> str | None:
    is_right = node["ends"].dtype in INDEX_DTYPES and [value.dtype for value in node.outputs] == ["int32", "float32"]
    return None if is_right else "it takes integers, and gives int32 and float32"


def choice_fault(product: Product) -> str:
    return f"index {{}} is out of range for {product.experts} experts"
