"""The table in which each module of this plugin lists its kernels and their resize functions."""

from collections.abc import Callable
from typing import Any

from vkcore.plugin import OpImpl, ResizeFn

Function = Callable[..., Any]


def full_names(names: str) -> list[str]:
    """`names` are ATen overloads, separated by spaces; a bare name is the default overload."""
    return [f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names.split()]


class Table:
    def __init__(self) -> None:
        self.impls: list[OpImpl] = []
        self.resizers: list[ResizeFn] = []

    def add(self, names: str, resize: Function, build: Function, **options: Any) -> None:
        for op in full_names(names):
            self.impls.append(OpImpl(op, build, **options))
            self.resizers.append(ResizeFn(op, resize))

    def op(self, names: str, resize: Function, **options: Any) -> Callable[[Function], Function]:
        """A decorator that adds the function below it as the `build` of these ops."""

        def register(build: Function) -> Function:
            self.add(names, resize, build, **options)
            return build

        return register
