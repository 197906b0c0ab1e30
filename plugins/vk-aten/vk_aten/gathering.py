"""Ops that read at indices held in tensors. Every index is range-checked."""

from collections.abc import Callable
from typing import Any

from vk_aten.selection import Selection, has_mask
from vk_aten.shapes import Shape, at_least_1d, require, wrap_axis
from vk_aten.table import Table
from vkcore.plugin import Bound, Call, Node, Tensor

OPS = Table()


def _reader(select: Callable[..., Selection]) -> Callable[..., Tensor]:
    def build(call: Call, *args: Any) -> Tensor:
        return select(*args).read(call, call.output())

    return build


def _rows(weight: Tensor, indices: Tensor, *_: Any) -> Selection:
    require(weight.rank == 2, "the table must be a matrix")
    return Selection.by_indices(weight, [indices], wraps=False)


def _slices(x: Tensor, axis: int, index: Tensor) -> Selection:
    require(index.rank <= 1, "the index must be a vector")
    return Selection.by_indices(at_least_1d(x), [None] * wrap_axis(axis, x.rank) + [at_least_1d(index)], wraps=False)


def _gathered_shape(x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Shape:
    if index.numel:
        Selection.along_axis(x, axis, index)
    return index.shape


def _refuse_masks(node: Node) -> str | None:
    return "with a mask, the result's shape depends on data" if has_mask(node["indices"]) else None


def _picked(node: Node, bound: Callable[[Any], Bound]) -> Bound:
    return Bound(bound(node.source).peak)


OPS.add("embedding", lambda *args: _rows(*args).shape, _reader(_rows), half_args=["weight"], bound=_picked)
OPS.add("index_select", lambda x, *args: _slices(x, *args).shape if x.rank else (), _reader(_slices), bound=_picked)
OPS.add("gather", _gathered_shape, _reader(lambda x, axis, index, _: Selection.along_axis(x, axis, index)))
OPS.add(
    "index.Tensor",
    lambda x, indices: Selection.by_indices(x, indices).shape,
    _reader(Selection.by_indices),
    accepts=_refuse_masks,
)
