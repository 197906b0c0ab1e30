"""Ops that make a tensor from numbers alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vk_aten.elementwise import as_int64, compute_integers, refuse_complex
from vk_aten.promotion import dtype_of
from vk_aten.shapes import Shape, require, same_shape
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Call, Expr, Graph, PassContext, Shader, Tensor, Value

OPS = Table()
ARANGE = Shader(__file__, "arange")


def fill(call: Call, value: Tensor | float, target: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return call.copy(value, target)
    if target.dtype in FLOATS:
        return call.elementwise(Expr.of("copy", value).steps(), [], target)
    return compute_integers(call, "copy", [bool(value) if target.dtype == "bool" else value], target)


def _given_shape(sizes: Sequence[int], *_: Any) -> Shape:
    return tuple(sizes)


def _full(call: Call, _: Any, value: Any, dtype: str | None = None) -> Tensor:
    return fill(call, value, call.output())


OPS.add("full", _given_shape, _full, live_ints=["fill_value"], accepts=refuse_complex)
OPS.add("full_like", same_shape, _full, live_ints=["fill_value"], accepts=refuse_complex)
OPS.add("fill.Scalar", same_shape, _full, live_ints=["value"], accepts=refuse_complex)
OPS.add(
    "scalar_tensor",
    lambda *_: (),
    lambda call, value, dtype: fill(call, value, call.output()),
    live_ints=["s"],
    accepts=refuse_complex,
)
# An empty tensor is filled with zeros, so that a result never depends on what the memory held before.
OPS.add("empty.memory_format empty_permuted empty_strided", _given_shape, lambda call, *_: fill(call, 0, call.output()))


def _arange_shape(start: Any, end: Any, step: Any, dtype: str | None) -> Shape:
    if dtype == "int64":
        start, end, step = int(start), int(end), int(step)
    require(step and (end - start) * step >= 0, f"steps of {step} do not lead from {start} to {end}")
    is_whole = all(isinstance(number, int) for number in (start, end, step))
    return (-((start - end) // step) if is_whole else math.ceil((end - start) / step),)


def arange(call: Call, start: float, step: float, y: Tensor) -> Tensor:
    is_whole = y.dtype not in FLOATS or all(number == as_int64(number) for number in (start, step))
    params: dict[str, Any] = {"count": y.numel}
    for name, number in (("start", start), ("step", step)):
        # PyTorch computes in float64, so each number is split into two float32 parts. The leading part has only eight
        # bits, so that its multiples are exact.
        fraction, exponent = math.frexp(number)
        leading = float(np.float32(math.ldexp(round(fraction * 256), exponent - 8)))
        params |= {name: as_int64(number), f"{name}_leading": leading, f"{name}_rest": float(number - leading)}
    call.dispatch(ARANGE, threads=y.numel, writes={"y": y}, params=params, constants={"IS_WHOLE": is_whole})
    return y


OPS.add("arange.start_step", _arange_shape, lambda call, start, end, step, _: arange(call, start, step, call.output()))


def count_from_zero(graph: Graph, context: PassContext) -> int:
    """`arange(start, end)` becomes `arange(end - start) + start`, so that a new start needs no new recording."""
    count = 0
    for node in graph.find("aten.arange.start_step"):
        start, end, step, y = node["start"], node["end"], node["step"], node.output
        is_whole = all(dtype_of(number) == "int64" for number in (start, end, step)) and y.dtype == "int64"
        if isinstance(start, Value) and is_whole and context.impl(node):
            span = graph.add("sym.sub", {"left": end, "right": start}, Value("int", is_scalar=True))
            steps = graph.add(node.op, node.named | {"start": 0, "end": span}, y.like())
            graph.replace(y, graph.add("aten.add.Tensor", {"self": steps, "other": start, "alpha": 1}, y.like()))
            count += 1
    return count
