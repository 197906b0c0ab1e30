"""Ops that write where a bool mask is set, and whose result has a known shape all the same."""

from collections.abc import Sequence

from vk_aten.creation import fill
from vk_aten.elementwise import choose, compute_integers, evaluate
from vk_aten.reductions import Combine
from vk_aten.scans import scan_rows
from vk_aten.selection import Selection, has_mask
from vk_aten.shapes import broadcast, require
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Call, Node, Tensor

OPS = Table()


@OPS.op("masked_scatter", lambda x, mask, source: broadcast(x.shape, mask.shape))
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    y = call.output()
    flags = call.reshape(mask.broadcast_to(y.shape), (y.numel,))
    counts = scan_rows(call, Combine.SUM, flags, call.empty(flags.shape, "int32"))
    if source.numel:
        places = compute_integers(call, "sub", (counts, 1, 1), call.empty(flags.shape, "int32"))
        places = compute_integers(call, "mul", (places, flags), call.empty(flags.shape, "int32"))
    else:
        # Use a dummy source of one element. Any set flag then points past its end and fails, as it should.
        source, places = fill(call, 0, call.empty((1,), y.dtype)), counts
    selection = Selection.by_indices(call.reshape(source, (source.numel,)), [places], wraps=False)
    return choose(call, mask, selection.read(call, call.empty(y.shape, y.dtype)), x, y)


def refuse_counted_masks(node: Node) -> str | None:
    """Refuses an index_put with a mask, unless that is its only index and all that it picks get the same values."""
    x, indices, values = node["self"], node["indices"], node["values"]
    if not has_mask(indices):
        return None
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    after = x.rank - axis - mask.rank
    varies = values.rank > after and values.shape[-after - 1] != 1
    return "how many elements the mask picks depends on data" if others or varies else None


def spread_masked(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> tuple[Tensor, Tensor]:
    """The mask and the values of `x[indices] = values`, each broadcast to `x`."""
    axis, mask = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    end = axis + mask.rank
    require(mask.shape == x.shape[axis:end], f"a mask of shape {list(mask.shape)} does not fit {list(x.shape)}")
    values = values.broadcast_to((*x.shape[:axis], 1, *x.shape[end:]))
    return (
        mask.strided(x.shape, (0,) * axis + mask.strides + (0,) * (x.rank - end)),
        values.strided(x.shape, values.strides[:axis] + (0,) * mask.rank + values.strides[axis + 1 :]),
    )


def put_masked(call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    mask, values = spread_masked(x, indices, values)
    if accumulate and x.dtype in FLOATS:
        values = evaluate(call, lambda x, values: x + values, (x, values), call.empty(x.shape, x.dtype))
    elif accumulate:
        values = compute_integers(call, "add", (x, values, 1), call.empty(x.shape, x.dtype))
    return choose(call, mask, values, x, call.output())
