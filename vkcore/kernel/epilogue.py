"""The arguments of epilogue.glsl, which stores a kernel's result through the formula that was fused into it."""

import math
from collections.abc import Sequence

from vkcore.kernel import formula
from vkcore.kernel.dispatch import Part
from vkcore.kernel.standard import StandardKernels
from vkcore.kernel.tensor import Tensor
from vkcore.program.dtypes import FLOATS
from vkcore.program.graph import Epilogue


def epilogue_part(kernels: StandardKernels, y: Tensor, order: Sequence[int] | None, epilogue: Epilogue | None) -> Part:
    """`y` lies in memory with its axes in `order`. The shader sees it as a matrix whose columns are the last axis."""
    axes = range(y.rank) if order is None else order
    stored = y.permute(axes)
    matrix = (math.prod(stored.shape[:-1]), stored.shape[-1] if stored.rank else 1)
    steps, operands, paired = epilogue or Epilogue(())
    if y.dtype not in FLOATS or len(operands) > formula.MAX_EPILOGUE_OPERANDS:
        raise ValueError("an epilogue needs a float result and at most three operands")
    part = Part(writes={"y": stored}, constants={"PAIRED": bool(paired), "WHOLE_QUADS": matrix[1] % 4 == 0})
    if epilogue:
        part.constants |= formula.encode(steps, 2 + len(operands))
    for index in range(formula.MAX_EPILOGUE_OPERANDS):
        part.reads[f"operand{index}"] = None
    for index, operand in enumerate(operands):
        spread = kernels.reshape(operand.broadcast_to(y.shape).permute(axes), matrix)
        varies = [size > 1 and stride > 0 for size, stride in zip(matrix, spread.strides, strict=True)]
        varies = [flag or size == 1 for flag, size in zip(varies, matrix, strict=True)]
        compact = [size if flag else 1 for flag, size in zip(varies, matrix, strict=True)]
        part.reads[f"operand{index}"] = kernels.dense(spread.strided(compact, spread.strides))
        part.constants[f"OPERAND{index}_AXES"] = 2 * varies[0] + varies[1]
    return part
