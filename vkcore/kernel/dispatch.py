"""The description of one dispatch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vkcore.kernel.shader import Shader
from vkcore.kernel.tensor import Tensor, dense_strides, merge_axes
from vkcore.program.graph import Node

# The same numbers as in vkcore.glsl.
TYPE_CODES = {
    name: code
    for code, name in enumerate(("float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"))
}


@dataclass
class Part:
    """The arguments that one GLSL include needs. Pass it to `Call.dispatch` among its `parts`."""

    reads: dict[str, Any] = field(default_factory=dict)
    writes: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Dispatch:
    shader: Shader
    groups: int
    constants: tuple[tuple[int, str, Any], ...]  # (id, struct code, value)
    params: dict[str, Any]  # numbers, Tensors, and lists of either
    reads: list[Tensor]
    writes: list[Tensor]
    node: Node | None
    fault: str  # what it means when the shader calls raise_fault; "" if it never does
    guarded: bool  # it writes nothing once an earlier dispatch has raised a fault


def walk(tensors: Sequence[Tensor]) -> Part:
    """For walk.glsl: steps through tensors of one shape together, in row-major order, whatever their strides."""
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise ValueError(f"shapes {[list(tensor.shape) for tensor in tensors]} differ")
    sizes, strides = merge_axes(tensors[0].shape, [tensor.strides for tensor in tensors])
    in_order = list(dense_strides(sizes))
    dense = sum(1 << index for index, steps in enumerate(strides) if steps == in_order)
    fixed = sum(1 << index for index, steps in enumerate(strides) if not any(steps))
    if dense | fixed == (1 << len(tensors)) - 1:
        return Part(params={"walk": 0}, constants={"WALK_RANK": 0, "WALK_DENSE": dense, "WALK_FIXED": fixed})
    table = [number for row in (sizes, *strides) for number in reversed(row)]
    return Part(params={"walk": table}, constants={"WALK_RANK": len(sizes), "WALK_DENSE": dense, "WALK_FIXED": fixed})
