"""The arguments of blocks.glsl, which reads a packed weight."""

from vkcore.kernel.abi import TYPE_CODES
from vkcore.kernel.dispatch import Part
from vkcore.kernel.tensor import Tensor
from vkcore.program.weight_format import BLOCK, WeightFormat


def packed_part(packed: Tensor, scales: Tensor, table: Tensor | None, format: WeightFormat, depth: int) -> Part:
    """For blocks.glsl: the dense arrays of a packed weight that has `depth` columns."""
    constants = {
        "BITS": format.bits,
        "ZERO": format.zero,
        "GROUP_SIZE": format.group_size,
        "FACTOR_SIZE": format.factor_size,
        "HAS_OFFSETS": format.has_offsets,
        "SCALE_KIND": TYPE_CODES[format.scale_dtype],
        "BLOCKS": depth // BLOCK,
        "CODE_BYTES": format.code_bytes(depth),
        "SCALE_BYTES": format.scale_bytes(depth),
        "GROUP_BYTES": format.group_bytes(depth),
    }
    return Part(reads={"packed": packed, "scales": scales, "table": table}, constants=constants)
