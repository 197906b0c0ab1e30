"""The kernels of vk.linear4bit and vk.embedding4bit, and the shapes of their results."""

import math
from typing import NamedTuple

from vk_linear4bit.packing import GROUP_SIZES
from vkcore.plugin import FLOATS, Call, Node, Shader, Tensor, tile, tuning

LINEAR, EMBEDDING = "vk.linear4bit", "vk.embedding4bit"
MATVEC, MATVEC_DOT, MATMUL, MATMUL_MATRIX, LOOKUP = (
    Shader(__file__, name) for name in ("matvec4", "matvec4_dot", "matmul4", "matmul4_matrix", "embedding4")
)
_BLOCK = 32  # A block is the weights that one 16-byte load brings.
# The shared memory of the mat-vec shaders, in bytes: for a block of x as integers or as floats, and for all else.
_INTEGER_BLOCK_BYTES, _FLOAT_BLOCK_BYTES, _OTHER_SHARED_BYTES = 72, 128, 1024


def _depth(packed: Tensor, scales: Tensor) -> int:
    is_matrix = packed.rank == scales.rank == 2 and packed.shape[0] == scales.shape[0] and packed.numel > 0
    if not is_matrix or (packed.dtype, scales.dtype) != ("uint8", "float16"):
        raise ValueError("the packed weight and its scales do not fit together")
    if 2 * packed.shape[1] not in [size * scales.shape[1] for size in GROUP_SIZES]:
        raise ValueError("the scales do not divide the weight into groups of 32, 64 or 128")
    return 2 * packed.shape[1]


def linear_shape(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    if x.shape[-1] != _depth(packed, scales) or (bias and bias.shape != packed.shape[:1]):
        raise ValueError(f"an input of shape {list(x.shape)}, or the bias, does not fit the weight")
    return (*x.shape[:-1], packed.shape[0])


def embedding_shape(indices: Tensor, packed: Tensor, scales: Tensor) -> tuple[int, ...]:
    return (*indices.shape, _depth(packed, scales))


def accepts_linear(node: Node) -> str | None:
    x, packed, bias = node["input"], node["packed"], node["bias"]
    if any(
        value.dtype not in FLOATS for value in (x, node.output, bias or x, node.norm.weight or x if node.norm else x)
    ):
        return "its input, bias and result must be floats"
    return "its bias is not one number for each row" if bias and bias.shape != packed.shape[:1] else None


def accepts_embedding(node: Node) -> str | None:
    fits = node["indices"].dtype in ("int64", "int32") and node.output.dtype in FLOATS
    return None if fits else "it takes int64 or int32 indices, and gives floats"


class MatvecShape(NamedTuple):
    workgroup: int
    lanes: int  # How many lanes share a row of the weight.
    rows: int  # How many rows each lane works on at once.
    unroll: int  # How many loads a lane has in flight for each row.
    resident: int  # How many workgroups a compute unit runs at once.


def _matvec_shape(call: Call, cols: int, blocks: int, paired: bool) -> MatvecShape:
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
    return MatvecShape(workgroup, lanes, rows, min(unroll, -(-blocks // lanes)), tuned.resident_threads // workgroup)


def build_linear(call: Call, x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    rows, cols, depth = math.prod(x.shape[:-1]), packed.shape[0], x.shape[-1]
    reads = {"packed": packed, "scales": scales, "bias": bias and call.dense(bias)}
    constants = {"BLOCKS": depth // _BLOCK, "GROUP_BLOCKS": depth // scales.shape[1] // _BLOCK}
    parts = [call.store_with_epilogue()]
    tuned = call.features.tuning.packed_matvec
    if rows > tuned.most_rows or depth > tuning.LONGEST_PACKED_DOT_PRODUCT:
        on_matrix_units = bool(call.features.matrix_size) and call.may_halve(x, 0)
        reads["x"] = call.normalized(
            x, call.norm, "float16" if on_matrix_units else "float32" if call.norm else x.dtype
        )
        tiling = tile(call, rows, cols, depth, matrix_units=on_matrix_units)
        shader, groups, workgroup = MATMUL_MATRIX if on_matrix_units else MATMUL, tiling.groups, tiling.workgroup
        parts.append(tiling.part)
        params = {}
    else:
        with_dot = (call.half or x.dtype == "float16") and call.features.integer_dot
        shape = _matvec_shape(call, cols, depth // _BLOCK, bool(call.epilogue and call.epilogue.paired))
        step = shape.lanes * shape.unroll
        block_bytes = _INTEGER_BLOCK_BYTES if with_dot else _FLOAT_BLOCK_BYTES
        room = (call.features.shared_bytes - _OTHER_SHARED_BYTES) // block_bytes // step
        constants |= {
            "LANES": shape.lanes,
            "ROWS": shape.rows,
            "UNROLL": shape.unroll,
            "STAGING_LOADS": tuned.input_loads_in_flight,
            "STAGED": step * min(room, -(-depth // _BLOCK // step)),
            "NORM": call.norm is not None,
        }
        weight, eps = call.norm or (None, 0.0)
        reads |= {"x": call.dense(x), "norm_weight": weight and call.dense(weight.broadcast_to([depth]))}
        batches = -(-cols // (shape.workgroup // shape.lanes * shape.rows))
        turns = -(-rows * batches // (shape.resident * call.features.compute_units))
        turns = min(turns, tuned.most_turns) if constants["STAGED"] >= constants["BLOCKS"] else 1
        params = {"tokens": rows, "cols": cols, "turns": turns, "eps": float(eps)}
        shader, workgroup = MATVEC_DOT if with_dot else MATVEC, shape.workgroup
        groups = rows * -(-batches // turns)
    call.dispatch(
        shader, groups=groups, workgroup=workgroup, reads=reads, params=params, constants=constants, parts=parts
    )


def build_embedding(call: Call, indices: Tensor, packed: Tensor, scales: Tensor) -> None:
    words = packed.shape[1] // 4
    call.dispatch(
        LOOKUP,
        threads=indices.numel * words,
        reads={"indices": call.dense(indices), "packed": packed, "scales": scales},
        writes={"y": call.output()},
        params={
            "count": indices.numel * words,
            "words": words,
            "rows": packed.shape[0],
            "group_words": words // scales.shape[1],
        },
        fault=f"index {{}} is out of range for an embedding of {packed.shape[0]} rows",
    )
