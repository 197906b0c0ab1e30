"""Sorting and searchsorted. The sort is a stable merge sort in which each element finds its rank by binary search."""

from typing import Any

from vk_aten.promotion import common_dtype
from vk_aten.selection import Selection
from vk_aten.shapes import Shape, at_least_1d, axis_last, require, require_integers, with_size, wrap_axis
from vk_aten.table import Table
from vkcore.plugin import Call, Shader, Tensor, walk

OPS = Table()
MERGE, SEARCH = Shader(__file__, "merge"), Shader(__file__, "search")


def sort_rows(call: Call, x: Tensor, values: Tensor, places: Tensor, descending: bool = False) -> None:
    """Sort along the last axis into dense `values` and `places`, which keep only the first few if they are narrower."""
    tuned = call.features.tuning.rows
    require_integers(places)
    width, keep = x.shape[-1], values.shape[-1]
    run, merged, x_places = 1, min(tuned.first_merge_ways, width), None
    while True:
        is_last = merged == width
        y, y_places = (values, places) if is_last else (call.empty(x.shape, x.dtype), call.empty(x.shape, "int32"))
        call.dispatch(
            MERGE,
            threads=x.numel,
            workgroup=tuned.least_workgroup,
            reads={"x": x, "x_places": x_places},
            writes={"y": y, "y_places": y_places},
            params={
                "count": x.numel,
                "width": width,
                "y_width": y.shape[-1],
                "run": run,
                "merged": merged,
                "keep": keep,
            },
            constants={"DESCENDING": descending},
            parts=[walk([x])],
        )
        if is_last:
            return
        x, x_places, run, merged = y, y_places, merged, min(merged * tuned.merge_ways, width)


def _sort(call: Call, x: Tensor, axis: int, descending: bool) -> None:
    axis = wrap_axis(axis, x.rank)
    order = sorted(range(x.rank), key=lambda other: other == axis)
    values, places = (axis_last(call.output(index, order), axis) for index in range(2))
    sort_rows(call, axis_last(x, axis), values, places, bool(descending))


def _top_shapes(x: Tensor, count: int, axis: int, largest: bool, is_sorted: bool) -> list[Shape]:
    axis = wrap_axis(axis, x.rank)
    size = at_least_1d(x).shape[axis]
    require(0 <= count <= size, f"an axis of {size} has no {count} elements to pick")
    return [with_size(x.shape, axis, count) if x.rank else ()] * 2


OPS.add("sort", lambda x, *_: [x.shape] * 2, _sort)
OPS.add("sort.stable", lambda x, *_: [x.shape] * 2, lambda call, x, stable, *args: _sort(call, x, *args))
OPS.add("topk", _top_shapes, lambda call, x, count, axis, largest, is_sorted: _sort(call, x, axis, largest))


def _search_shape(rows: Tensor, x: Tensor, narrow: bool, right: bool, side: str | None, sorter: Tensor | None) -> Shape:
    fits = rows.rank == 1 or (rows.rank == x.rank > 1 and rows.shape[:-1] == x.shape[:-1])
    require(fits and (sorter or rows).shape == rows.shape, f"{list(x.shape)} cannot be found in {list(rows.shape)}")
    return x.shape


@OPS.op("searchsorted.Tensor", _search_shape)
def _search(call: Call, rows: Tensor, x: Tensor, narrow: bool, right: bool, side: str | None, sorter: Any) -> None:
    if sorter:
        rows = Selection.along_axis(rows, -1, sorter).read(call, call.empty(rows.shape, rows.dtype))
    require_integers(call.output())
    dtype = common_dtype((rows, x))
    call.dispatch(
        SEARCH,
        threads=x.numel,
        reads={"sorted": call.dense(rows, dtype), "x": call.dense(x, dtype)},
        writes={"y": call.output()},
        params={"width": rows.shape[-1], "share": x.numel if rows.rank == 1 else x.shape[-1], "count": x.numel},
        constants={"RIGHT": bool(right) or side == "right"},
    )
