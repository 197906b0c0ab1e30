"""4-bit linear and embedding layers."""

from collections.abc import Iterator

import numpy as np

from vk_linear4bit import kernels
from vk_linear4bit.kernels import EMBEDDING, LINEAR
from vk_linear4bit.packing import dequantized
from vk_linear4bit.rewrite import quantize_layers
from vkcore.plugin import Decomposition, OpImpl, OpSchema, Pass, ResizeFn, Trait, hookimpl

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
    yield Pass("quantize", quantize_layers, options={"quantize": None, "group_size": 32})


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(LINEAR, ("input", "packed", "scales", "bias"), traits=[Trait.PREFERS_MATRIX])
    yield OpSchema(EMBEDDING, ("indices", "packed", "scales"))
    yield OpImpl(
        LINEAR,
        kernels.build_linear,
        accepts=kernels.accepts_linear,
        packs=_PACKS,
        half_args=["input"],
        takes_epilogue=True,
        feature_args=["packed", "scales", "bias"],
    )
    yield OpImpl(EMBEDDING, kernels.build_embedding, accepts=kernels.accepts_embedding, packs=_PACKS)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(LINEAR, kernels.linear_shape)
    yield ResizeFn(EMBEDDING, kernels.embedding_shape)
