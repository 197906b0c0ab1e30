"""The pass that gives linear and embedding layers packed weights when a model is compiled with `quantize=`."""

from contextlib import closing
from functools import partial

from vk_linear4bit.layers import read_packed
from vk_linear4bit.quantizer.matrices import Matrix, find_families, find_layers, install, pack_family
from vk_linear4bit.quantizer.rounding import check_group_size, quantize_without_data
from vk_linear4bit.quantizer.threads import map_in_threads
from vkcore.plugin import FLOATS, Graph, PassContext, Value, VkcoreError

_BITS = {"int4": 4, "int8": 8}
_LARGE = 1 << 26  # weights


def read_options(context: PassContext) -> tuple[int | None, int]:
    """The bits of a code, or None if nothing is to be quantized, and the number of weights that share a scale."""
    mode, group_size = context.options["quantize"], context.options["group_size"]
    if mode is not None and not (isinstance(mode, str) and mode in ("none", *_BITS)):
        raise VkcoreError(f"quantize must be 'int4', 'int8' or None, not {mode!r}.")
    check_group_size(group_size)
    return _BITS.get(mode or "none"), group_size


def quantize_layers(graph: Graph, context: PassContext) -> int:
    bits, length = read_options(context)
    if bits is None:
        return 0
    if not find_layers(graph, context):
        context.note("Nothing was quantized: the graph has no linear or embedding layer.")
    families = find_families(graph, context, bits, length)
    pack = partial(pack_family, context, lambda matrix: quantize_without_data(matrix.data, matrix.bits, length))
    with closing(map_in_threads(pack, families, _is_large)) as packed:
        count = sum(install(graph, context, *pair) for pair in zip(families, packed, strict=True))
    read = {node["weight"] for node in find_layers(graph, context)}
    if names := dict.fromkeys(value.name for value in graph.values() if _is_weight(value) and value not in read):
        context.note(f"Not quantized, as they are read by no linear or embedding layer: {', '.join(names)}.")
    read_packed(graph, context)  # A pass that is ordered after this one expects to find the packed layers' ops.
    return count


def _is_large(family: list[Matrix]) -> bool:
    """Whether all threads should share its rows, as one of them would take long and hold much."""
    return sum(matrix.data.size for matrix in family) >= _LARGE


def _is_weight(value: Value) -> bool:
    """Whether it is a float constant larger than a vector, such as a convolution's."""
    return value.is_constant and value.dtype in FLOATS and sum(size != 1 for size in value.shape) > 1
