"""Runs models that were quantized in PyTorch, and keeps their weights packed."""

from collections.abc import Iterator

from vk_torch_quant.decomposed import DECOMPOSITIONS
from vk_torch_quant.doubles import narrow_doubles
from vk_torch_quant.layers import pack_layers
from vkcore.plugin import Decomposition, Pass, hookimpl

VKCORE_API = 1


@hookimpl
def vk_partition_support() -> Iterator[Decomposition]:
    for op, function in DECOMPOSITIONS.items():
        yield Decomposition(op, function)


@hookimpl
def vk_pass() -> Iterator[Pass]:
    # An assert is one more reader of a product, which would hide a scale that is applied after it.
    yield Pass("pack_dequantized_weights", pack_layers, phase="simplify", after=["drop_metadata_asserts"])
    yield Pass("narrow_doubles", narrow_doubles, phase="simplify")
