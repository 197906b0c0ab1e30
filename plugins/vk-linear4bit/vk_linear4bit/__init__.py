"""Linear and embedding layers with packed weights of 4 to 8 bits, and the quantizer that makes such weights."""

from collections.abc import Iterator

import numpy as np

from vk_linear4bit import branches, kernels, ops
from vk_linear4bit.layers import read_packed
from vk_linear4bit.quantizer.calibration import calibrate_layers
from vk_linear4bit.quantizer.rewrite import quantize_layers
from vk_linear4bit.quantizer.rounding import dequantized
from vkcore.plugin import DEQUANTIZE, Decomposition, OpImpl, OpSchema, Pass, ResizeFn, Trait, hookimpl

__all__ = ["dequantized"]
VKCORE_API = 1

# The file already holds the weights as the kernels read them, so packing leaves them unchanged.
_PACKS = {"packed": np.asarray, "scales": np.asarray}


def _keep(*args: object) -> object:
    return NotImplemented


@hookimpl
def vk_partition_support() -> Iterator[Decomposition]:
    # This keeps linear layers from being decomposed, so the pass finds them even if no other plugin implements them.
    yield Decomposition("aten.linear.default", _keep)


@hookimpl
def vk_pass() -> Iterator[Pass]:
    options = {"quantize": None, "group_size": 32, "calibration": None}
    # Calibrating runs the graph in PyTorch, so it comes before patterns bring in ops that only the GPU has.
    yield Pass("calibrate", calibrate_layers, phase="simplify", after=["as-linear"], options=options)
    yield Pass("quantize", quantize_layers, options=options)
    yield Pass("read-packed", read_packed, after=["quantize"])
    # What may be stored as halves is decided before this phase, while the bound of each total can still be seen.
    yield Pass("add-branches", branches.fuse_branches, phase="finalize", before=["squeeze", "prepack"])


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    for op, arguments in ops.LINEAR_ARGUMENTS.items():
        yield OpSchema(op, arguments, traits=[Trait.PREFERS_MATRIX])
        yield OpImpl(
            op,
            kernels.build_linear,
            accepts=ops.accepts_linear,
            packs=_PACKS,
            half_args=["input"],
            takes_epilogue=True,
            feature_args=["packed", "scales", "bias"],
            bound=ops.linear_bound,
            scales_rows=True,
        )
    for op in sorted(set(branches.ADDING.values())):
        yield OpSchema(op, branches.ARGUMENTS)
        yield OpImpl(
            op,
            branches.build_adding,
            accepts=branches.accepts_adding,
            packs=_PACKS,
            takes_epilogue=True,
            feature_args=["packed", "scales", "bias"],
        )
    for op, arguments in ops.EMBEDDING_ARGUMENTS.items():
        yield OpSchema(op, arguments)
        yield OpImpl(op, kernels.build_embedding, accepts=ops.accepts_embedding, packs=_PACKS)
    # Any other use of a packed weight unpacks it on each call, so that it stays packed between calls.
    packs = {"codes": np.asarray, "scales": np.asarray}
    yield OpImpl(DEQUANTIZE, kernels.build_matrix, accepts=ops.accepts_matrix, packs=packs, bound=ops.matrix_bound)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield from (ResizeFn(op, ops.linear_shape) for op in ops.LINEAR_ARGUMENTS)
    yield from (ResizeFn(op, branches.adding_shapes) for op in sorted(set(branches.ADDING.values())))
    yield from (ResizeFn(op, ops.embedding_shape) for op in ops.EMBEDDING_ARGUMENTS)
    yield ResizeFn(DEQUANTIZE, ops.matrix_shape)
