"""The description of one dispatch, checked against its shader."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkcore.kernel.abi import FIRST_NUMBER_SLOT, NO_TYPE, TYPE_CODES
from vkcore.kernel.shader import Shader
from vkcore.kernel.tensor import Tensor, dense_strides, merge_axes

_FLOAT = struct.Struct("<f")
_FLOAT_LIMIT = 2.0**128 - 2.0**103  # a double of this size or more rounds to infinity as a float32
_FIXED_SLOTS = {_FLOAT.pack(0.0): 0, _FLOAT.pack(1.0): 1}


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
    constants: tuple[tuple[int, bytes], ...]  # each specialization constant's id and value; id 0 is the workgroup size
    numbers: bytes  # the float32 values that the shader reads from memory
    params: dict[str, Any]  # numbers, Tensors, and lists of either
    reads: list[Tensor]
    writes: list[Tensor]
    fault: str  # what it means when the shader calls raise_fault, or "" if it never does
    guarded: bool  # True if it writes nothing once an earlier dispatch has raised a fault


def describe_dispatch(
    shader: Shader, groups: int, workgroup: int, subgroup: int, arguments: Part, fault: str, guarded: bool
) -> Dispatch:
    """Raises ValueError if the arguments are not those that the shader declares, or a number does not fit its place."""
    tensors = arguments.reads | arguments.writes
    params = {name: _as_float32(item) for name, item in arguments.params.items()}
    params |= tensors
    interface = shader.interface
    unknown = [name for name in arguments.constants.keys() - interface.settable if not name.startswith("VK_")]
    if unknown or params.keys() != interface.names:
        mismatch = {*unknown, *params.keys() ^ interface.names}
        raise ValueError(f"shader {shader.name} and its dispatch disagree about {', '.join(sorted(mismatch))}")
    known: dict[str, Any] = {"SUBGROUP": subgroup}
    for name, constant in interface.type_constants.items():
        if name in tensors and not isinstance(tensor := tensors[name], list | tuple):
            known[constant] = NO_TYPE if tensor is None else TYPE_CODES[tensor.dtype]
    known |= arguments.constants
    try:
        numbers = _assign_slots(known, interface.numbers)
        constants = [(0, struct.pack("<I", workgroup))]
        constants += [
            (number, kind.pack(_as_float32(known[name]) if kind.format == "<f" else known[name]))
            for name, (number, kind) in interface.constants.items()
            if name in known
        ]
        _check_params(shader, params)
    except struct.error as error:
        raise ValueError(f"a number does not fit shader {shader.name}: {error}") from error
    reads, writes = _flatten(arguments.reads.values()), _flatten(arguments.writes.values())
    return Dispatch(shader, groups, tuple(constants), numbers, params, reads, writes, fault, guarded)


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


def _check_params(shader: Shader, params: Mapping[str, Any]) -> None:
    """A file may hold any number at all, so each must prove to fit while the op that gave it can still be named."""
    plain = []
    for name in shader.interface.params:
        item = params[name]
        if isinstance(item, list | tuple):
            table = [number for number in item if not isinstance(number, Tensor)]
            struct.pack("<" + "".join(["i" if number < 0 else "I" for number in table]), *table)
        plain.append(0 if item is None or isinstance(item, (Tensor, list, tuple)) else item)
    shader.interface.layout.pack(0, 0, 0, *plain)


def _flatten(items: Iterable[Any]) -> list[Tensor]:
    return [x for item in items for x in (item if isinstance(item, (list, tuple)) else (item,)) if x is not None]


def _as_float32(number: Any) -> Any:
    """`struct` refuses a float that is too large for 32 bits, so this makes it infinite."""
    return math.copysign(math.inf, number) if isinstance(number, float) and abs(number) >= _FLOAT_LIMIT else number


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
