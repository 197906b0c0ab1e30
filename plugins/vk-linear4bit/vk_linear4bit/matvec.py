"""The product of one row, or of a few one by one, with a packed weight. Its speed is that of reading the weight."""

import math
from typing import NamedTuple

from vkcore.plugin import Call, Part, Shader, Tensor, WeightFormat

MATVEC, MATVEC_DOT = (Shader(__file__, name) for name in ("matvec", "matvec_dot"))
BLOCK = 32  # The shaders read this many weights of a row at once.
# The shared memory of the mat-vec shaders, in bytes: for a block of x as integers, for each sum over it, for a block
# as floats, and for all else but a table.
_INTEGER_BLOCK_BYTES, _RUN_BYTES, _FLOAT_BLOCK_BYTES, _OTHER_SHARED_BYTES = 64, 8, 128, 1024


class MatvecShape(NamedTuple):
    workgroup: int
    lanes: int  # How many lanes share a row of the weight.
    rows: int  # How many rows each lane works on at once.
    unroll: int  # How many loads a lane has in flight for each row.
    resident: int  # How many workgroups a compute unit runs at once.


def _matvec_shape(call: Call, cols: int, blocks: int, paired: bool, bits: int) -> MatvecShape:
    """How to share a weight of `cols` rows, each of `blocks` blocks, between threads. `tuning` explains the numbers."""
    features, tuned, rows = call.features, call.features.tuning.packed_matvec, 2 if paired else 1
    has_short_rows = blocks < tuned.short_blocks
    if has_short_rows and cols >= tuned.wide_rows_per_unit * features.compute_units:
        lanes = tuned.short_lanes
    elif paired and cols >= tuned.occupancy * tuned.wide_rows_per_unit * features.compute_units:
        lanes = tuned.wide_paired_lanes
    else:
        lanes = tuned.lanes
    lanes = min(lanes, features.subgroup_size)
    filling = (
        size
        for size in tuned.workgroups
        if size <= features.max_workgroup and cols * lanes >= tuned.occupancy * features.compute_units * size * rows
    )
    workgroup = next(filling, min(tuned.workgroups))
    if has_short_rows and lanes == tuned.short_lanes:
        unroll = tuned.short_unroll
    else:
        unroll = tuned.crowded_unroll if paired and workgroup == tuned.resident_threads else tuned.unroll
    if bits > tuned.most_unrolled_bits and workgroup == tuned.resident_threads:
        unroll = tuned.crowded_unroll
    return MatvecShape(workgroup, lanes, rows, min(unroll, -(-blocks // lanes)), tuned.resident_threads // workgroup)


def multiply_rows(call: Call, x: Tensor, cols: int, format: WeightFormat, has_table: bool, parts: list[Part]) -> None:
    features, tuned = call.features, call.features.tuning.packed_matvec
    rows, depth, blocks = math.prod(x.shape[:-1]), x.shape[-1], x.shape[-1] // BLOCK
    with_dot = (call.half or x.dtype == "float16") and features.integer_dot and not has_table
    shape = _matvec_shape(call, cols, blocks, bool(call.epilogue and call.epilogue.paired), format.bits)
    runs = 2 if (format.factor_size or format.group_size) < BLOCK else 1
    block_bytes = _INTEGER_BLOCK_BYTES + runs * _RUN_BYTES if with_dot else _FLOAT_BLOCK_BYTES
    levels, step = has_table << format.bits, shape.lanes * shape.unroll
    room = (features.shared_bytes - _OTHER_SHARED_BYTES - 4 * levels) // block_bytes // step
    staged = step * min(room, -(-blocks // step))
    constants = {"LANES": shape.lanes, "ROWS": shape.rows, "UNROLL": shape.unroll, "STAGED": staged}
    constants |= {"STAGING_LOADS": tuned.input_loads_in_flight, "NORM": call.norm is not None}
    weight, eps = call.norm or (None, 0.0)
    batches = -(-cols // (shape.workgroup // shape.lanes * shape.rows))
    turns = -(-rows * batches // (shape.resident * features.compute_units))
    turns = max(min(turns, tuned.most_turns), 1) if staged >= blocks else 1
    call.dispatch(
        MATVEC_DOT if with_dot else MATVEC,
        groups=rows * -(-batches // turns),
        workgroup=shape.workgroup,
        reads={"x": call.dense(x), "norm_weight": weight and call.dense(weight.broadcast_to([depth]))},
        params={"tokens": rows, "cols": cols, "turns": turns, "eps": float(eps)},
        constants=constants | ({"TABLE_SIZE": levels} if has_table else {}),
        parts=parts,
    )
