"""vk.linear4bit(x, packed, scales, bias) and vk.embedding4bit(indices, packed, scales)."""

import math
from typing import NamedTuple

from vk_linear4bit.packing import GROUP_SIZES
from vkcore.plugin import FLOATS, Call, Node, Shader, Tensor, tile

LINEAR, EMBEDDING = "vk.linear4bit", "vk.embedding4bit"
MATVEC, MATVEC_DOT, MATMUL, MATMUL_MATRIX, LOOKUP = (
    Shader(__file__, name) for name in ("matvec4", "matvec4_dot", "matmul4", "matmul4_matrix", "embedding4")
)
_BLOCK = 32  # weights in one 16-byte load
_FEW_ROWS = 4
_MAX_TURNS = 64
_MAX_MATVEC_DEPTH = 1 << 17  # some drivers end long loops silently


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
    x, packed, _, bias = node.args
    if any(
        value.dtype not in FLOATS for value in (x, node.output, bias or x, node.norm.weight or x if node.norm else x)
    ):
        return "its input, bias and result must be floats"
    return "its bias is not one number for each row" if bias and bias.shape != packed.shape[:1] else None


def accepts_embedding(node: Node) -> str | None:
    fits = node.args[0].dtype in ("int64", "int32") and node.output.dtype in FLOATS
    return None if fits else "it takes int64 or int32 indices, and gives floats"


class MatvecShape(NamedTuple):
    workgroup: int
    lanes: int  # that share a row
    rows: int  # of each lane
    unroll: int  # loads in flight for each row
    resident: int  # workgroups that a compute unit runs at once


def _matvec_shape(call: Call, cols: int, blocks: int, paired: bool) -> MatvecShape:
    """The largest workgroup that leaves no compute unit idle, since each workgroup stages x for itself."""
    features, rows = call.features, 2 if paired else 1
    is_short = blocks < 32 and cols >= 128 * features.compute_units
    is_wide = paired and cols >= 0.9 * 128 * features.compute_units  # half the lanes still fill every unit
    lanes = min(features.subgroup_size, 8 if is_short else 16 if is_wide else 32)
    fitting = (size for size in (1024, 512) if size <= features.max_workgroup)
    workgroup = next((size for size in fitting if cols * lanes >= 0.9 * features.compute_units * size * rows), 256)
    unroll = 3 if lanes == 8 and blocks < 32 else 1 if paired and workgroup == 1024 else 2
    return MatvecShape(workgroup, lanes, rows, min(unroll, -(-blocks // lanes)), 1024 // workgroup)


def build_linear(call: Call, x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    rows, cols, depth = math.prod(x.shape[:-1]), packed.shape[0], x.shape[-1]
    reads = {"packed": packed, "scales": scales, "bias": bias and call.dense(bias)}
    constants = {"BLOCKS": depth // _BLOCK, "GROUP_BLOCKS": depth // scales.shape[1] // _BLOCK}
    parts = [call.store_with_epilogue()]
    if rows > _FEW_ROWS or depth > _MAX_MATVEC_DEPTH:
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
        room = (call.features.shared_bytes - 1024) // (72 if with_dot else 128) // step
        constants |= {
            "LANES": shape.lanes,
            "ROWS": shape.rows,
            "UNROLL": shape.unroll,
            "STAGED": step * min(room, -(-depth // _BLOCK // step)),
            "NORM": call.norm is not None,
        }
        weight, eps = call.norm or (None, 0.0)
        reads |= {"x": call.dense(x), "norm_weight": weight and call.dense(weight.broadcast_to([depth]))}
        batches = -(-cols // (shape.workgroup // shape.lanes * shape.rows))
        turns = -(-rows * batches // (shape.resident * call.features.compute_units))
        turns = min(turns, _MAX_TURNS) if constants["STAGED"] >= constants["BLOCKS"] else 1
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
