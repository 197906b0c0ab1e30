"""The op vk.float64: one elementwise operation on float64 numbers, whose bits are held in int64 tensors.

"widen" makes such bits from a tensor of any dtype, and "narrow" gives float32. `right` is None if there is one operand.
"""

import numpy as np

from vkcore.plugin import Call, Shader, Tensor, walk

FLOAT64 = "vk.float64"
_SHADER = Shader(__file__, "float64")
_BINARY = ("add", "sub", "mul", "div")
_OPERATIONS = (*_BINARY, "sin", "cos", "widen", "narrow")  # in the order of the shader's opcodes


def resize(operation: str, left: Tensor, right: Tensor | None) -> tuple[int, ...]:
    operands = [left] if right is None else [left, right]
    if operation not in _OPERATIONS or (operation in _BINARY) != (right is not None):
        raise ValueError(f"no float64 operation {operation!r} takes {len(operands)} operands")
    if operation != "widen" and any(x.dtype != "int64" for x in operands):
        raise ValueError("the bits of float64 numbers must be held as int64")
    return np.broadcast_shapes(*(x.shape for x in operands))


def build(call: Call, operation: str, left: Tensor, right: Tensor | None) -> None:
    y = call.output()
    if y.dtype != ("float32" if operation == "narrow" else "int64"):
        raise ValueError(f"{operation} cannot give {y.dtype}")
    left, right = left.broadcast_to(y.shape), (right or left).broadcast_to(y.shape)
    call.dispatch(
        _SHADER,
        threads=y.numel,
        reads={"left": left, "right": right},
        writes={"y": y},
        params={"count": y.numel},
        constants={"OPERATION": _OPERATIONS.index(operation)},
        parts=[walk([left, right])],
    )
