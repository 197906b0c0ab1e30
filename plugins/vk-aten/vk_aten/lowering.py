"""Which ops reach the GPU by being decomposed into others."""

import threading
from functools import partial
from typing import Any

from vk_aten.table import full_names
from vkcore.plugin import GPU_DTYPES, Decomposition

# These are decomposed by the functions in decompositions.py.
_OURS = (
    "addbmm var_mean.correction native_dropout searchsorted.Scalar bucketize.Tensor bucketize.Scalar _cdist_forward "
    "_pdist_forward _embedding_bag _embedding_bag_forward_only kthvalue median median.dim nanmedian nanmedian.dim put "
    "index_reduce special_spherical_bessel_j0 polygamma _trilinear histc unbind_copy.int fmax fmin lcm "
    "round.decimals linalg_vector_norm _is_all_true _is_any_true mode nonzero_static ldexp.Tensor frexp.Tensor "
    "nextafter segment_reduce"
)
# PyTorch has decompositions for these, but does not apply them when it exports.
_PYTORCHS = (
    "addmv dist as_strided_copy narrow_copy permute_copy view_copy new_empty_strided "
    "native_batch_norm _native_batch_norm_legit_functional _batch_norm_no_update _batch_norm_with_update_functional"
)
_inside = threading.local()


def _decompose(name: str, is_ours: bool, *args: Any, **kwargs: Any) -> Any:
    import torch

    from vk_aten import decompositions

    _, packet, overload = name.split(".")
    op = getattr(getattr(torch.ops.aten, packet), overload)
    function = getattr(decompositions, packet) if is_ours else torch._decomp.decomposition_table.get(op)
    dtypes = [getattr(arg, "dtype", arg) for arg in (*args, *kwargs.values())]
    on_gpu = all(str(d).removeprefix("torch.") in GPU_DTYPES for d in dtypes if isinstance(d, torch.dtype))
    # An op with a dtype that the GPU lacks stays on the CPU, where it is faster and more exact in one piece.
    if function is None or not on_gpu or getattr(_inside, "op", None) is op:
        return NotImplemented
    results = function(*args, **kwargs)
    if not (isinstance(results, tuple) and any(result is None for result in results)):
        return results
    # Where the decomposition gives None, use the result of the original op. That op is dropped if nothing reads it.
    _inside.op = op
    try:
        originals = op(*args, **kwargs)
    finally:
        _inside.op = None
    return tuple(original if new is None else new for new, original in zip(results, originals, strict=True))


# The records are made only once, because the compiler uses them as the key of a cache.
RECORDS = tuple(
    Decomposition(name, partial(_decompose, name, names is _OURS))
    for names in (_OURS, _PYTORCHS)
    for name in full_names(names)
)
