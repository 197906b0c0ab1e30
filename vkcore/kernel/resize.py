"""Runs ops' resize functions, and checks their results against the shapes that PyTorch traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from vkcore.errors import VkcoreError, first_line
from vkcore.kernel.tensor import Tensor
from vkcore.program.graph import Dim, Node, Value, map_values
from vkcore.program.report import describe


class Resizer(Protocol):
    """A plugin's ResizeFn record."""

    @property
    def function(self) -> Callable[..., Any]: ...


@contextmanager
def blamed_on(node: Node, plugin: str) -> Iterator[None]:
    """Turns what a plugin raises for a node into a VkcoreError that names both."""
    try:
        yield
    except VkcoreError:
        raise
    except Exception as error:
        raise VkcoreError(f"{describe(node)} ({plugin}) cannot run: {first_line(error)}.") from error


def _fits(shape: tuple[int, ...], value: Value) -> bool:
    sizes = zip(value.shape, shape, strict=False)
    return len(shape) == len(value.shape) and all([type(dim) is Dim or dim == size for dim, size in sizes])


def output_shapes(node: Node, resizer: Resizer, args: Sequence[Any]) -> list[tuple[int, ...]]:
    """The shapes of the node's results for these arguments. Raises ValueError if the graph expects others."""
    result = resizer.function(*args)
    several = isinstance(result, list) and (
        (bool(result) and isinstance(result[0], list | tuple)) or len(node.outputs) != 1
    )
    shapes = [tuple(map(int, shape)) for shape in (result if several else [result])]
    if node.epilogue and not isinstance(node.epilogue.paired, bool):
        raise ValueError("whether its results are paired must be fixed")
    if node.epilogue and node.epilogue.paired:
        if shapes[0][-1] % 2:
            raise ValueError("an odd number of results cannot be paired")
        shapes[0] = (*shapes[0][:-1], shapes[0][-1] // 2)
    if len(shapes) != len(node.outputs) or not all(map(_fits, shapes, node.outputs)):
        raise ValueError(f"its resize function gives {shapes}, not {[value.shape for value in node.outputs]}")
    return shapes


class _FromData(Exception):
    """A size has no example, because it depends on the elements of a tensor."""


def _example(dim: int | Dim | None) -> int:
    size = dim.example if isinstance(dim, Dim) else dim
    if size is None:
        raise _FromData
    return size


def _example_arg(value: Value) -> Any:
    if value.is_scalar:
        return _example(value.size)
    return Tensor.allocate([_example(dim) for dim in value.shape], value.dtype)


def check_at_example(node: Node, resizer: Resizer) -> None:
    """Raises if the resize function refuses the example sizes or disagrees with the graph about them."""
    try:
        args = map_values(node.args, _example_arg)
        traced = [tuple(map(_example, value.shape)) for value in node.outputs]
    except _FromData:
        return
    if (shapes := output_shapes(node, resizer, args)) != traced:
        raise ValueError(f"its resize function gives {shapes}, not {traced}")
