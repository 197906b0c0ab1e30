"""Ops that write at indices held in tensors, in place where they can.

Indices are checked before anything is written, and sorted, so that duplicates resolve the same way on every run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from vk_aten.copying import fit_source
from vk_aten.creation import fill
from vk_aten.elementwise import compute_integers, evaluate, refuse_complex
from vk_aten.masking import put_masked, refuse_counted_masks, spread_masked
from vk_aten.reductions import Combine, wide_dtype
from vk_aten.selection import Selection, has_mask
from vk_aten.shapes import Shape, at_least_1d, require
from vk_aten.sorting import sort_rows
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Call, Shader, Tensor, walk

OPS = Table()
SCATTER = Shader(__file__, "scatter")
_REDUCTIONS = {
    "sum": Combine.SUM,
    "add": Combine.SUM,
    "mean": Combine.SUM,
    "prod": Combine.PRODUCT,
    "multiply": Combine.PRODUCT,
    "amax": Combine.MAXIMUM,
    "amin": Combine.MINIMUM,
    None: Combine.REPLACE,
}


def write(call: Call, selection: Selection, values: Tensor, op: Combine, includes_self: bool = True) -> None:
    """Combine each selected element with the matching element of `values`, which has the selection's shape."""
    if not values.numel:
        return
    offsets, entries = selection.offsets(call), None
    count = offsets.numel
    if count > 1:
        unsorted, offsets, entries = offsets, call.empty((count,), "int32"), call.empty((count,), "int32")
        sort_rows(call, unsorted, offsets, entries)
    order = sorted(range(values.rank), key=lambda axis: axis not in selection.index_axes)
    values, y, width = values.permute(order), selection.source, values.numel // count
    is_real = y.dtype in FLOATS
    per_round = call.features.tuning.rows.most_scattered_items
    partials = call.empty((count, width), wide_dtype(is_real)) if count > per_round and op != Combine.REPLACE else None
    gap = 1
    while True:
        span = min(gap * per_round, count) if partials else count
        call.dispatch(
            SCATTER,
            threads=values.numel,
            reads={"values": values, "offsets": offsets, "entries": entries},
            writes={"y": y, "partials": partials},
            params={"entry_count": count, "width": width, "gap": gap, "span": span},
            constants={
                "OP": int(op),
                "IS_REAL": is_real,
                "IS_FIRST": gap == 1,
                "IS_LAST": span == count,
                "INCLUDES_SELF": includes_self,
            },
            parts=[walk([values, selection.base.permute(order)])],
            guarded=True,
        )
        if span == count:
            return
        gap = span


def _put_shape(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Shape:
    if has_mask(indices):
        spread_masked(x, indices, values)
    else:
        fit_source(values, Selection.by_indices(x, indices).shape)
    return x.shape


@OPS.op("index_put", _put_shape, accepts=refuse_counted_masks)
def _index_put(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    if has_mask(indices):
        return put_masked(call, x, indices, values, accumulate)
    selection = Selection.by_indices(call.updated(x), indices)
    write(call, selection, fit_source(values, selection.shape), Combine.SUM if accumulate else Combine.REPLACE)
    return selection.source


def _leading_part(values: Tensor, index: Tensor) -> Tensor:
    values, shape = at_least_1d(values), at_least_1d(index).shape
    fits = values.rank == len(shape) and all(wanted <= size for wanted, size in zip(shape, values.shape, strict=False))
    require(fits, f"values of shape {list(values.shape)} do not cover an index of {list(index.shape)}")
    return values.strided(shape, values.strides)


def _scatter_shape(x: Tensor, axis: int, index: Tensor, values: Any, *_: Any) -> Shape:
    if index.numel:
        Selection.along_axis(x, axis, index)
        if isinstance(values, Tensor) and values.rank:
            _leading_part(values, index)
    return x.shape


def _scatter(
    call: Call, x: Tensor, axis: int, index: Tensor, values: Any, reduction: str | None = None, with_self: bool = True
) -> Tensor:
    y = call.output() if reduction == "mean" else call.updated(x)
    if not index.numel:
        return call.copy(x, y) if reduction == "mean" else y
    if not isinstance(values, Tensor):
        values = fill(call, values, call.empty((), y.dtype))
    values = _leading_part(values, index) if values.rank else values.broadcast_to(at_least_1d(index).shape)
    totals = call.copy(x, call.empty(x.shape, wide_dtype(y.dtype in FLOATS))) if reduction == "mean" else y
    write(call, Selection.along_axis(totals, axis, index), values, _REDUCTIONS[reduction], bool(with_self))
    if reduction != "mean":
        return y
    ones = fill(call, 1, call.empty((), "int32")).broadcast_to(values.shape)
    counts = fill(call, 1, call.empty(x.shape, "int32"))
    write(call, Selection.along_axis(counts, axis, index), ones, Combine.SUM, bool(with_self))
    if y.dtype in FLOATS:
        return evaluate(call, lambda totals, counts: totals / counts, (totals, counts), y)
    return compute_integers(call, "floor_divide", (call.dense(totals, y.dtype), counts), y, "int64")


OPS.add("scatter.src scatter.reduce scatter_reduce.two", _scatter_shape, _scatter)
OPS.add("scatter.value scatter.value_reduce", _scatter_shape, _scatter, live_ints=["value"], accepts=refuse_complex)
OPS.add("scatter_add", _scatter_shape, partial(_scatter, reduction="sum"))
