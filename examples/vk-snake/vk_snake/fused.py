"""The Snake activation: what to look for, the result's shape, and the dispatch."""

from typing import Any

import numpy as np

from vkcore.plugin import Call, Shader, Tensor, walk

OP = "snake.snake.default"
SHADER = Shader(__file__, "snake")


def snake(x: Any, alpha: Any) -> Any:
    return x + (alpha * x).sin() ** 2 / alpha


def resize(x: Tensor, alpha: Tensor) -> tuple[int, ...]:
    return np.broadcast_shapes(x.shape, alpha.shape)


def build(call: Call, x: Tensor, alpha: Tensor) -> None:
    y = call.output()
    x, alpha = x.broadcast_to(y.shape), alpha.broadcast_to(y.shape)
    call.dispatch(
        SHADER,
        threads=y.numel,
        reads={"x": x, "alpha": alpha},
        writes={"y": y},
        params={"count": y.numel},
        parts=[walk([x, alpha])],
    )
