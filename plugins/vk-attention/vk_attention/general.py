"""The kernel for every form of scaled_dot_product_attention: any rank, with batches and masks that broadcast."""

import math

import numpy as np

from vk_attention.kernels import attend, build_spans
from vk_attention.ops import Scoring
from vkcore.plugin import Call, Tensor


def sdpa_shape(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> tuple[int, ...]:
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"q, k and v of shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not fit together"
        )
    if grouped and any(q.shape[-3] % x.shape[-3] for x in (k, v)):
        raise ValueError("the heads of k and v must divide those of q")
    batches = [(*x.shape[:-3], q.shape[-3]) if grouped else x.shape[:-2] for x in (q, k, v)]
    return (*np.broadcast_shapes(*batches), q.shape[-2], v.shape[-1])


def build_sdpa(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    *leading, heads, queries, dim = (1, 1, *call.shapes[0])
    batch, keys = math.prod(leading), k.shape[-2]

    def four_axes(x: Tensor, head_count: int, rows: int, width: int) -> Tensor:
        if x.rank > 2 and x.shape[-3] not in (1, head_count):
            # k and v have different numbers of heads, so repeat the heads of the one that has fewer.
            shape, strides = list(x.shape), list(x.strides)
            shape.insert(-2, head_count // shape[-3])
            strides.insert(-2, 0)
            x = call.reshape(x.strided(shape, strides), (*x.shape[:-3], head_count, rows, width))
        return call.reshape(x.broadcast_to((*leading, head_count, rows, width)), (batch, head_count, rows, width))

    kv_heads = math.lcm(*((1, *x.shape)[-3] for x in (k, v)))
    spans = None
    if mask:
        mask.broadcast_to((*leading, heads, queries, keys))
        *mask_leading, mask_heads, mask_rows, _ = (1, 1, 1, *mask.shape)
        if math.prod(mask_leading) == 1:
            mask = call.reshape(mask.broadcast_to((*mask.shape[:-1], keys)), (1, mask_heads, mask_rows, keys))
        else:
            mask = four_axes(mask, mask_heads, mask_rows, keys)
        mask = call.dense(mask)
        spans = build_spans(call, mask)
    y = call.empty((batch, heads, queries, dim), call.dtypes[0], (0, 2, 1, 3))
    q = four_axes(q, heads, queries, q.shape[-1])
    k, v = (four_axes(x, kv_heads, keys, x.shape[-1]) for x in (k, v))
    attend(call, q, k, v, mask, spans, Scoring(q.shape[-1] ** -0.5 if scale is None else scale, causal=causal), y)
    return call.reshape(y, call.shapes[0])
