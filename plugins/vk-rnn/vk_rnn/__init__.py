"""PyTorch's recurrent layers, LSTM, GRU and RNN, at any length."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from vk_rnn import kernel
from vkcore.plugin import FLOATS, Decomposition, OpImpl, OpSchema, ResizeFn, hookimpl

VKCORE_API = 1


def _layers(cell: str, *args: Any, **kwargs: Any) -> Any:
    from vk_rnn.torch_ops import layers

    return layers(cell, *args, **kwargs)


@hookimpl
def vk_partition_support() -> Iterator[Decomposition]:
    for cell in kernel.GATES:
        yield Decomposition(f"aten.{cell}.input", partial(_layers, cell), early=True)


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(kernel.RECURRENCE, ("cell", "gates", "weight", "bias", "projection", "hidden", "memory"))
    yield OpImpl(kernel.RECURRENCE, kernel.build, name="recurrence", dtypes=FLOATS, half_args=["weight", "projection"])


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(kernel.RECURRENCE, kernel.resize)
