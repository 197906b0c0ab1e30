"""Reads and writes slices whose start changes between calls.

The shader reads the start from memory, so a new start needs no new recording of the GPU's commands.
"""

from collections.abc import Iterator
from typing import Any

from vkcore.plugin import (
    Call,
    Graph,
    HostOp,
    Node,
    OpImpl,
    OpSchema,
    PassContext,
    ResizeFn,
    Shader,
    Tensor,
    Value,
    walk,
)

READ, WRITE, BOUNDS, INDEX = "vk.read_window", "vk.write_window", "vk.slice_bounds", "vk.select_index"
_SLICES = ("aten.slice.Tensor", "aten.slice_scatter.default")
_SELECTS = ("aten.select.int", "aten.select_scatter.default")
_SHADER = Shader(__file__, "window")


def use_windows(graph: Graph, context: PassContext) -> int:
    moving = _moving_integers(graph)
    count = 0
    for node in graph.find(*_SLICES, *_SELECTS):
        is_slice, size = node.op in _SLICES, node["self"].shape[node["dim"]]
        position = node["start" if is_slice else "index"]
        if position not in moving or not isinstance(size, int) or node.named.get("step", 1) != 1:
            continue
        if not context.impl(node):
            continue
        start, length = Value("int", is_scalar=True), Value("int", is_scalar=True)
        if is_slice:
            bounds = {"size": size, "start": position, "end": node["end"]}
            graph.insert(Node(BOUNDS, bounds, (start, length), scope=node.scope))
        else:
            graph.insert(Node(INDEX, {"size": size, "index": position}, (start,), scope=node.scope))
        window = {"dim": node["dim"] % node["self"].rank, "start": start, "length": length if is_slice else None}
        graph.edit(node, op=WRITE if "src" in node.named else READ, args=window)
        count += 1
    return count


def _moving_integers(graph: Graph) -> set[Any]:
    """The scalars that can change while every input's shape stays the same."""
    moving = {value for value in graph.inputs if value.is_scalar}
    sizes = {value.size for value in moving}
    for node in graph.nodes:
        moving.update(value for value in node.inputs if value.is_scalar and value.size and value.size in sizes)
        if any(value in moving or not value.is_scalar for value in node.inputs):
            moving.update(value for value in node.outputs if value.is_scalar)
    return moving


def slice_bounds(size: int, start: int, end: int | None) -> list[int]:
    span = range(size)[start:end]
    return [span.start, len(span)]


def select_index(size: int, index: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for an axis of {size}")
    return index % size


def _window_shape(x: Tensor, axis: int, start: Tensor, length: int | None) -> tuple[int, ...]:
    """The shape of the window. If `length` is None, the window is one item and its axis is dropped."""
    if (start.shape, start.dtype) != ((), "int64") or not 0 <= axis < x.rank:
        raise ValueError("a window needs an axis and an integer start")
    if not 0 <= (1 if length is None else length) <= x.shape[axis]:
        raise ValueError(f"a window of {length} does not fit an axis of {x.shape[axis]}")
    return (*x.shape[:axis], *([] if length is None else [length]), *x.shape[axis + 1 :])


def _resize_write(x: Tensor, source: Tensor, axis: int, start: Tensor, length: int | None) -> tuple[int, ...]:
    if source.shape != (shape := _window_shape(x, axis, start, length)):
        raise ValueError(f"{list(source.shape)} does not fit the {list(shape)} of {list(x.shape)} at this position")
    return x.shape


def _copy(call: Call, whole: Tensor, part: Tensor, axis: int, start: Tensor, length: int | None, writes: bool) -> None:
    size = 1 if length is None else length
    window = whole.narrow(axis, 0, size)
    pair = [window.try_reshape(part.shape) or window, part]
    x, y = (part, whole) if writes else (whole, part)
    call.dispatch(
        _SHADER,
        threads=part.numel,
        reads={"x": x, "start": start},
        writes={"y": y},
        params={"count": part.numel, "step": whole.strides[axis], "last_start": whole.shape[axis] - size},
        constants={"WRITES": writes},
        parts=[walk(pair[::-1] if writes else pair)],
        fault=f"position {{}} is outside an axis of {whole.shape[axis]}",
        guarded=writes,
    )


def _build_read(call: Call, x: Tensor, axis: int, start: Tensor, length: int | None) -> None:
    _copy(call, x, call.output(), axis, start, length, writes=False)


def _build_write(call: Call, x: Tensor, source: Tensor, axis: int, start: Tensor, length: int | None) -> None:
    _copy(call, call.updated(x), source, axis, start, length, writes=True)


def window_ops() -> Iterator[HostOp | OpImpl | OpSchema]:
    yield OpSchema(BOUNDS, ("size", "start", "end"))
    yield OpSchema(INDEX, ("size", "index"))
    yield OpSchema(READ, ("self", "dim", "start", "length"))
    yield OpSchema(WRITE, ("self", "src", "dim", "start", "length"))
    yield HostOp(BOUNDS, slice_bounds)
    yield HostOp(INDEX, select_index)
    yield OpImpl(READ, _build_read, live_ints=["start"])
    yield OpImpl(WRITE, _build_write, live_ints=["start"])


def window_resizers() -> Iterator[ResizeFn]:
    yield ResizeFn(READ, _window_shape)
    yield ResizeFn(WRITE, _resize_write)
