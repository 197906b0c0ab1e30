"""The product of one row, or of a few one by one, with a packed weight. Its speed is that of reading the weight."""

import math
from typing import NamedTuple

from vk_linear4bit.matvec_shapes import MatvecShape, Product
from vkcore.plugin import Call, Part, Shader, Tensor, WeightFormat

MATVEC, MATVEC_DOT = (Shader(__file__, name) for name in ("matvec", "matvec_dot"))
BLOCK = 32  # The shaders read this many weights of a row at once.
# The shared memory of the mat-vec shaders, in bytes: for a block of x as integers, for each sum over it, for a block
# as floats, and for all else but a table.
_INTEGER_BLOCK_BYTES, _RUN_BYTES, _FLOAT_BLOCK_BYTES, _OTHER_SHARED_BYTES = 64, 8, 128, 1536


class Branch(NamedTuple):
    """Makes x a branch that is first added to the residual stream. branches.py says how."""

    residual: Tensor
    gains: Tensor
    eps: float
    total: Tensor | None  # Where to store the sum, if anything needs it.


def _uses_dot(call: Call, x: Tensor, has_table: bool) -> bool:
    return (call.half or x.dtype == "float16") and call.features.integer_dot and not has_table


def _plan(call: Call, x: Tensor, cols: int, format: WeightFormat, has_table: bool) -> tuple[MatvecShape, int]:
    """The shape of the work, and how many blocks of x shared memory holds at once."""
    blocks, runs = x.shape[-1] // BLOCK, 2 if (format.factor_size or format.group_size) < BLOCK else 1
    paired, with_dot = bool(call.epilogue and call.epilogue.paired), _uses_dot(call, x, has_table)
    shape = Product(call.features, math.prod(x.shape[:-1]), cols, blocks, format, paired, with_dot).shape()
    block_bytes = _INTEGER_BLOCK_BYTES + runs * _RUN_BYTES if with_dot else _FLOAT_BLOCK_BYTES
    room = (call.features.shared_bytes - _OTHER_SHARED_BYTES - 4 * (has_table << format.bits)) // block_bytes
    shape = shape._replace(unroll=min(shape.unroll, room // shape.lanes))
    step = shape.lanes * shape.unroll
    return shape, step * min(room // step, -(-blocks // step))


def can_add_branch(call: Call, x: Tensor, cols: int, format: WeightFormat, has_table: bool) -> bool:
    """Whether a whole row fits both in a workgroup's registers and in its shared memory."""
    shape, staged = _plan(call, x, cols, format, has_table)
    held = shape.workgroup * call.features.tuning.packed_matvec.most_branch_items
    return cols > 0 and x.shape[-1] <= min(held, staged * BLOCK)


def multiply_rows(
    call: Call,
    x: Tensor,
    cols: int,
    format: WeightFormat,
    has_table: bool,
    parts: list[Part],
    branch: Branch | None = None,
) -> None:
    tuned = call.features.tuning.packed_matvec
    rows, depth, blocks = math.prod(x.shape[:-1]), x.shape[-1], x.shape[-1] // BLOCK
    shape, staged = _plan(call, x, cols, format, has_table)
    residual: Tensor | None
    gains: Tensor | None
    if branch:
        residual, gains, eps, total = branch
        has_norm = gains.shape[0] == 2
    else:
        (weight, eps), has_norm = call.norm or (None, 0.0), call.norm is not None
        residual, gains, total = None, weight and call.dense(weight.broadcast_to([depth])), None
    constants = {"LANES": shape.lanes, "ROWS": shape.rows, "UNROLL": shape.unroll, "STAGED": staged}
    constants |= {"STAGING_LOADS": tuned.input_loads_in_flight, "NORM": has_norm}
    batches = -(-cols // (shape.workgroup // shape.lanes * shape.rows))
    turns = shape.turns if staged >= blocks else 1
    constants |= {"TAKES_TURNS": turns > 1, "ONE_TOKEN": rows == 1}
    call.dispatch(
        MATVEC_DOT if _uses_dot(call, x, has_table) else MATVEC,
        groups=rows * -(-batches // turns),
        workgroup=shape.workgroup,
        reads={"x": call.dense(x), "gains": gains, "residual": residual},
        writes={"total": total},
        params={"tokens": rows, "cols": cols, "turns": turns, "eps": float(eps)},
        constants=constants | ({"TABLE_SIZE": 1 << format.bits} if has_table else {}),
        parts=parts,
    )
