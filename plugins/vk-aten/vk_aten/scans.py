"""Running sums, products and extremes along an axis."""

from functools import partial

from vk_aten.creation import arange
from vk_aten.elementwise import compute_integers, evaluate
from vk_aten.reductions import Combine, cast_first, wide_dtype
from vk_aten.shapes import axis_last, power_of_two, same_shape
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Call, Expr, Shader, Tensor, walk

OPS = Table()
SCAN = Shader(__file__, "scan")


def scan_rows(call: Call, op: Combine, x: Tensor, y: Tensor) -> Tensor:
    """Write the running `op` along the last axis of `x` into `y`, and return `y`."""
    tuned = call.features.tuning.rows
    width, is_real = x.shape[-1], y.dtype in FLOATS
    lanes = min(power_of_two(-(-width // tuned.items)), tuned.most_lanes)
    rows, chunks = x.numel // width, -(-width // (lanes * tuned.items))

    def run(carries: Tensor | None, target: Tensor | None, totals: Tensor | None) -> None:
        call.dispatch(
            SCAN,
            threads=rows * chunks * lanes,
            workgroup=max(lanes, tuned.least_workgroup),
            reads={"x": x, "carries": carries},
            writes={"y": target, "totals": totals},
            params={"rows": rows, "width": width, "chunks": chunks},
            constants={"OP": int(op), "IS_REAL": is_real, "LANES": lanes, "ITEMS": tuned.items},
            parts=[walk([x, y])],
        )

    carries = None
    if chunks > 1:
        totals, carries = (call.empty((rows, chunks), wide_dtype(is_real)) for _ in range(2))
        run(None, None, totals)
        scan_rows(call, op, totals, carries)
    run(carries, y, None)
    return y


def _scan(op: Combine, call: Call, x: Tensor, axis: int, dtype: str | None = None) -> None:
    scan_rows(call, op, axis_last(cast_first(call, x, dtype), axis), axis_last(call.output(), axis))


def _running_extreme(op: Combine, call: Call, x: Tensor, axis: int) -> None:
    x = axis_last(x, axis)
    best = scan_rows(call, op, x, axis_last(call.output(0), axis))
    if not call.used[1]:
        return
    if best.dtype != x.dtype:  # Once rounded to float16, the extremes no longer equal the elements they came from.
        best = scan_rows(call, op, x, call.empty(x.shape, x.dtype))
    leads = call.empty(x.shape, "bool")
    if x.dtype in FLOATS:
        evaluate(call, lambda x, best: Expr.of("eq", x, best) + Expr.of("ne", x, x), (x, best), leads)
    else:
        compute_integers(call, "eq", (x, best), leads, x.dtype)
    columns = arange(call, 0, 1, call.empty(x.shape[-1:], "int32"))
    marks = compute_integers(call, "mul", (leads, columns), call.empty(x.shape, "int32"))
    scan_rows(call, Combine.MAXIMUM, marks, axis_last(call.output(1), axis))


OPS.add("cumsum", same_shape, partial(_scan, Combine.SUM))
OPS.add("cumprod", same_shape, partial(_scan, Combine.PRODUCT))
OPS.add("logcumsumexp", same_shape, partial(_scan, Combine.LOG_SUM_EXP), dtypes=FLOATS)
OPS.add("cummax", lambda x, axis: [x.shape] * 2, partial(_running_extreme, Combine.MAXIMUM))
OPS.add("cummin", lambda x, axis: [x.shape] * 2, partial(_running_extreme, Combine.MINIMUM))
