"""Arithmetic on Python scalars, with Python's own meaning."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from vkcore.plugin import HostOp, Node, Value

_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(operator, name) for name in _OPERATORS} | {
    "min": min,
    "max": max,
}


def _only_numbers(node: Node) -> str | None:
    numbers = all(arg.is_scalar if isinstance(arg, Value) else isinstance(arg, int | float) for arg in node.args)
    return None if numbers else "it takes only numbers"


def scalar_ops() -> Iterator[HostOp]:
    for name, function in _FUNCTIONS.items():
        yield HostOp(f"sym.{name}", function, accepts=_only_numbers)
