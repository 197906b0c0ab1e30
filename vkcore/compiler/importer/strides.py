"""Restates the ops that address a tensor's storage.

In the graph a tensor is its elements alone, and `as_strided` reads them in row-major order. In PyTorch it reads the
storage beneath, which may be laid out otherwise and may hold elements that the tensor itself leaves out.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vkcore.compiler.importer.builder import Builder
from vkcore.errors import VkcoreError
from vkcore.program.arrays import from_torch
from vkcore.program.graph import Value

AS_STRIDED, AS_STRIDED_SCATTER = "aten.as_strided.default", "aten.as_strided_scatter.default"
_CURE = "Call .contiguous() first, or use unfold, diagonal or indexing."


def restate(builder: Builder, node: Any, args: list[Any]) -> Value:
    """Imports a call of either op. `args` are its FX arguments in schema order."""
    owner = _owner(args[0])
    stored, given, result = owner.meta["val"], args[0].meta["val"], node.meta["val"]
    order = _dense_order(stored)
    if order is None:
        if str(node.target) != AS_STRIDED:
            raise VkcoreError(f"{node.target} is applied to a tensor with gaps in its storage. {_CURE}")
        return _read_around_gaps(builder, builder.arg(owner), stored, result)

    def view(source: Value, example: Any) -> Value:
        offset = example.storage_offset() - stored.storage_offset()
        end = _last_place(example) - stored.storage_offset()
        if statically_known_true(example.numel() > 0) and any(
            map(statically_known_true, (offset < 0, end >= stored.numel()))
        ):
            raise _outside(source)
        geometry = [builder.number(item) for item in (tuple(example.shape), example.stride(), offset)]
        return builder.emit(AS_STRIDED, (source, *geometry), builder.value(example, node.name))

    source = builder.arg(owner)
    in_order = source.like(shape=[source.shape[axis] for axis in order])
    source = builder.emit("aten.permute.default", (source, order), in_order)
    if str(node.target) == AS_STRIDED:
        return view(source, result)
    offset = args[-1].meta["val"] if isinstance(args[-1], torch.fx.Node) else args[-1]
    offset = builder.number((given.storage_offset() if offset is None else offset) - stored.storage_offset())
    return view(builder.emit(AS_STRIDED_SCATTER, (source, *builder.arg(args[1:-1]), offset), source.like()), given)


def _last_place(example: Any) -> Any:
    steps = zip(example.shape, example.stride(), strict=True)
    return example.storage_offset() + sum((size - 1) * stride for size, stride in steps)


def _outside(source: Value) -> VkcoreError:
    return VkcoreError(f"as_strided reaches memory outside the elements of {source.name}. Pass the whole tensor.")


def _owner(node: Any) -> Any:
    """The node of which `node` is a view, through any number of views."""
    while node.op == "call_function":
        maker = node.args[0] if node.target is operator.getitem else node
        if not getattr(maker.target, "is_view", False) or maker.args[0].meta["val"].dtype != node.meta["val"].dtype:
            break
        node = maker.args[0]
    return node


def _dense_order(example: Any) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost, if the elements lie there with no gap or overlap."""
    order = [axis for axis, size in enumerate(example.shape) if statically_known_true(size == 1)]
    step = 1
    while left := [axis for axis in range(example.dim()) if axis not in order]:
        axis = next((axis for axis in left if statically_known_true(example.stride(axis) == step)), None)
        if axis is None:
            return tuple(range(example.dim())) if statically_known_true(example.numel() == 0) else None
        order.insert(0, axis)
        step = step * example.shape[axis]
    return tuple(order)


def _read_around_gaps(builder: Builder, source: Value, stored: Any, result: Any) -> Value:
    """Looks up, for each element of the view, which element of `source` lies at its place."""
    numbers = [item for x in (stored, result) for item in (*x.shape, *x.stride(), x.storage_offset())]
    if not all(isinstance(number, int) for number in numbers):
        raise VkcoreError(f"as_strided is applied to a dynamic tensor with gaps in its storage. {_CURE}")
    size = 1 + max(0, _last_place(stored), _last_place(result))
    held, wanted = (torch.arange(size).as_strided(x.shape, x.stride(), x.storage_offset()) for x in (stored, result))
    elements = torch.full((size,), -1).index_put_((held.reshape(-1),), torch.arange(held.numel()))[wanted]
    if (elements < 0).any():
        raise _outside(source)
    flat = builder.emit("aten.view.default", (source, (held.numel(),)), source.like(shape=[held.numel()]))
    index = Value.constant(from_torch(elements), source.name)
    return builder.emit("aten.index.Tensor", (flat, (index,)), source.like(shape=index.shape))
