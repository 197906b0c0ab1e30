"""PyTorch's type promotion, for graph Values, GPU Tensors and Python numbers alike."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from vkcore.plugin import FLOATS, Tensor, Value

_ORDER = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32")
_MIXED = {frozenset({"uint8", "int8"}): "int16", frozenset({"float16", "bfloat16"}): "float32"}
_SCALARS = {"bool": "bool", "int": "int64", "float": "float32"}


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Tensor) or (isinstance(arg, Value) and not arg.is_scalar)


def dtype_of(arg: Any) -> str:
    return arg.dtype if is_tensor(arg) else _SCALARS[arg.dtype if isinstance(arg, Value) else type(arg).__name__]


def _wider(one: str, other: str) -> str:
    return _MIXED.get(frozenset({one, other})) or max(one, other, key=_ORDER.index)


def _category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def common_dtype(args: Iterable[Any]) -> str:
    """The dtype that PyTorch promotes to.

    Tensors with axes decide it, unless a 0-dim tensor or a number is of a higher category: bool, integer, float.
    """
    tiers: tuple[list[str], ...] = ([], [], [])
    for arg in args:
        if isinstance(arg, Tensor | Value | int | float):
            tiers[2 if not is_tensor(arg) else 0 if arg.rank else 1].append(dtype_of(arg))  # type: ignore[union-attr]
    return max((reduce(_wider, tier) for tier in tiers if tier), key=_category)
