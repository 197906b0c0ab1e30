"""A reduction: the squared distance between the rows of two tensors, with no tensor of differences in memory."""

from typing import Any

import numpy as np

from vkcore.plugin import Call, Shader, Tensor, walk

OP = "snake.distance"
SHADER = Shader(__file__, "distance")


def distance(a: Any, b: Any) -> Any:
    return ((a - b) ** 2).sum(-1)


def resize(a: Tensor, b: Tensor) -> tuple[int, ...]:
    *rows, _ = np.broadcast_shapes(a.shape, b.shape)  # This raises ValueError for two scalars too.
    return tuple(rows)


def build(call: Call, a: Tensor, b: Tensor) -> None:
    y, shape = call.output(), np.broadcast_shapes(a.shape, b.shape)
    a, b = a.broadcast_to(shape), b.broadcast_to(shape)
    call.dispatch(
        SHADER,
        groups=y.numel,
        reads={"a": a, "b": b},
        writes={"y": y},
        params={"width": shape[-1]},
        parts=[walk([a, b])],
        fault="this driver cannot loop over a row of {} elements; upgrade it",
    )
