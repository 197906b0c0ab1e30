"""The description of one dispatch, checked against its shader."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkcore.kernel.abi import FIRST_NUMBER_SLOT, NO_TYPE, TYPE_CODES
from vkcore.kernel.shader import Shader
from vkcore.kernel.tensor import Tensor, dense_strides, merge_axes

_FLOAT, _UINT = struct.Struct("<f"), struct.Struct("<I")
_FLOAT_LIMIT = 2.0**128 - 2.0**103  # a double of this size or more rounds to infinity as a float32
_FIXED_SLOTS = {_FLOAT.pack(0.0): 0, _FLOAT.pack(1.0): 1}


@dataclass
class Part:
    """The arguments that one GLSL include needs. Pass it to `Call.dispatch` among its `parts`."""

    reads: dict[str, Any] = field(default_factory=dict)
    writes: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    flops: float = 0  # as for `Call.dispatch`


@dataclass(eq=False)
class Dispatch:
    shader: Shader
    groups: int
    constants: tuple[tuple[int, bytes], ...]  # each specialization constant's id and value; id 0 is the workgroup size
    numbers: bytes  # the float32 values that the shader reads from memory
    params: dict[str, Any]  # numbers, Tensors, and lists of either
    reads: list[Tensor]
    writes: list[Tensor]
    fault: str  # what it means when the shader calls raise_fault, or "" if it never does
    guarded: bool  # True if it writes nothing once an earlier dispatch has raised a fault
    workgroup: int
    flops: float  # an estimate of its work, or 0 if each thread has little


def describe_dispatch(
    shader: Shader, groups: int, workgroup: int, subgroup: int, arguments: Part, fault: str, guarded: bool
) -> Dispatch:
    """Raises ValueError if the arguments are not those that the shader declares, or a constant does not fit."""
    tensors, interface = arguments.reads | arguments.writes, shader.interface
    params = arguments.params | tensors
    unknown = [name for name in arguments.constants.keys() - interface.settable if not name.startswith("VK_")]
    if unknown or params.keys() != interface.names:
        mismatch = {*unknown, *params.keys() ^ interface.names}
        raise ValueError(f"shader {shader.name} and its dispatch disagree about {', '.join(sorted(mismatch))}")
    known: dict[str, Any] = {"SUBGROUP": subgroup}
    for name, constant in interface.type_constants.items():
        if type(tensor := tensors.get(name, ())) is Tensor:
            known[constant] = TYPE_CODES[tensor.dtype]
        elif tensor is None:
            known[constant] = NO_TYPE
    known |= arguments.constants
    for name in interface.floats:
        for numbers_by_name in (params, known):
            if name in numbers_by_name:
                numbers_by_name[name] = _as_float32(numbers_by_name[name])
    declared = interface.constants
    try:
        numbers = _assign_slots(known, interface.numbers)
        constants = [(entry[0], entry[1].pack(item)) for name, item in known.items() if (entry := declared.get(name))]
    except struct.error as error:
        raise ValueError(f"a number does not fit shader {shader.name}: {error}") from error
    constants.sort()
    reads, writes = _flatten(arguments.reads.values()), _flatten(arguments.writes.values())
    numbered = ((0, _UINT.pack(workgroup)), *constants)
    return Dispatch(
        shader, groups, numbered, numbers, params, reads, writes, fault, guarded, workgroup, arguments.flops
    )


def _assign_slots(constants: dict[str, Any], names: Sequence[str]) -> bytes:
    """Give each VK_NUMBER its slot in `constants`, and return the values that have to be in memory."""
    numbers = b""
    for name in names:
        if name in constants:
            packed = _FLOAT.pack(_as_float32(constants[name]))
            slot = constants[f"VK_SLOT_{name}"] = _FIXED_SLOTS.get(packed, FIRST_NUMBER_SLOT + len(numbers) // 4)
            numbers += packed if slot >= FIRST_NUMBER_SLOT else b""
    if numbers:
        constants["VK_HAS_NUMBERS"] = True
    return numbers


def _flatten(items: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for item in items:
        if type(item) is Tensor:
            tensors.append(item)
        elif item is not None:
            tensors += item
    return tensors


def _as_float32(number: Any) -> Any:
    """`struct` refuses a float that is too large for 32 bits, so this makes it infinite."""
    return math.copysign(math.inf, number) if isinstance(number, float) and abs(number) >= _FLOAT_LIMIT else number


def walk(tensors: Sequence[Tensor]) -> Part:
    """For walk.glsl: steps through tensors of one shape together, in row-major order, whatever their strides."""
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"shapes {[list(tensor.shape) for tensor in tensors]} differ")
    table, rank, dense, fixed = _walk(tensors[0].shape, *[tensor.strides for tensor in tensors])
    return Part(params={"walk": table}, constants={"WALK_RANK": rank, "WALK_DENSE": dense, "WALK_FIXED": fixed})


def _walk(shape: tuple[int, ...], *all_strides: tuple[int, ...]) -> tuple[list[int] | int, int, int, int]:
    """The table of sizes and strides, or 0 if none is needed; its rank; and masks of the dense and fixed tensors."""
    if all_strides.count(dense_strides(shape)) == len(all_strides) and math.prod(shape) > 1:
        return 0, 0, (1 << len(all_strides)) - 1, 0
    sizes, strides = merge_axes(shape, all_strides)
    in_order = list(dense_strides(sizes))
    dense = sum(1 << index for index, steps in enumerate(strides) if steps == in_order)
    fixed = sum(1 << index for index, steps in enumerate(strides) if not any(steps))
    if dense | fixed == (1 << len(all_strides)) - 1:
        return 0, 0, dense, fixed
    return [number for row in (sizes, *strides) for number in reversed(row)], len(sizes), dense, fixed
