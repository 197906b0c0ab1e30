"""The plugin's ops, the shapes of their results, and which nodes the kernels accept.

Queries, keys and values are [batch, heads, sequence, head size].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from vkcore.plugin import FLOATS, Node, OpSchema, Tensor

SDPA = "aten.scaled_dot_product_attention.default"
SPANS, SLOTS, ATTENTION, CACHED = "vk.mask_spans", "vk.cache_slots", "vk.attention", "vk.cached_attention"
NORMED, WITH_SINKS, CACHED_WITH_SINKS = f"{CACHED}/normed", f"{ATTENTION}/sinks", f"{CACHED}/sinks"
PLACES, PAGED, PAGED_READ = "vk.page_places", "vk.paged_attention", "vk.paged_attention/read"
MAX_HEAD_SIZE = 512
CACHES = ("key_cache", "value_cache")
ROTATION = ("cos", "sin", "interleaved", "rotated")  # These mean what they do in Trait.ROTARY_EMBEDDING.
# The first four names are PyTorch's, so that one piece of code can read any kind of attention node.
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "spans", "scoring")
SCHEMAS = (
    # Finds, for each row of a mask, the range of keys that it lets a query see.
    OpSchema(SPANS, ("mask",)),
    # Checks positions against the size of a cache, and gives the row of the cache to write for each.
    OpSchema(SLOTS, ("positions", "capacity")),
    OpSchema(ATTENTION, _ATTENTION_ARGUMENTS),
    # Rotates `query` and `key` if there are tables, writes `key` and `value` into the caches at `slots`, and attends
    # to the caches. Its results are the attention's output and the two updated caches.
    OpSchema(CACHED, (*_ATTENTION_ARGUMENTS, *CACHES, "slots", *ROTATION)),
    # The same, but each head of `query` and of `key` first gets an RMS norm. The two rows of `gains` are their weights.
    OpSchema(NORMED, (*_ATTENTION_ARGUMENTS, *CACHES, "slots", *ROTATION, "gains", "eps")),
    # In these each head has a sink: one more score in every softmax, for a key that has no value.
    # `sinks` is [heads, 1, 1], or [1, heads, 1, 1].
    OpSchema(WITH_SINKS, (*_ATTENTION_ARGUMENTS, "sinks")),
    OpSchema(CACHED_WITH_SINKS, (*_ATTENTION_ARGUMENTS, *CACHES, "slots", *ROTATION, "sinks")),
    # Checks the indices of a paged cache, of which only the shape matters. For each sequence it gives the pages that
    # it reads, from `tables`, followed by the slots that its new rows go to, from `pages` and `offsets`.
    OpSchema(PLACES, ("tables", "pages", "offsets", "cache")),
    # Cached attention over caches of [pages, heads, page size, head size], with norms and sinks if they are given.
    OpSchema(PAGED, (*_ATTENTION_ARGUMENTS, *CACHES, "places", *ROTATION, "gains", "eps", "sinks")),
    # Attention whose `key` and `value` are such caches, which it only reads.
    OpSchema(PAGED_READ, (*_ATTENTION_ARGUMENTS, "sinks", "places")),
)


class Scoring(NamedTuple):
    scale: float
    softcap: float = 0.0  # Unless this is 0, each score becomes softcap * tanh(score / softcap).
    causal: bool = False
    zero_if_hidden: bool = True  # If True, a query that sees no key gives zeros. Otherwise it gives NaN.


def key_count(q: Tensor, k: Tensor, places: Tensor | None) -> int:
    """How many keys each sequence has. With `places`, `k` is a paged cache."""
    return (places.shape[1] - q.shape[2]) * k.shape[2] if places else k.shape[2]


def spans_shape(mask: Tensor) -> tuple[int, ...]:
    return (*mask.shape[:-1], 4)


def slots_shape(positions: Tensor, capacity: int) -> tuple[int, ...]:
    if positions.rank != 1 or positions.dtype not in ("int64", "int32") or not 0 < capacity < 2**31:
        raise ValueError("cache positions must be a vector of integers")
    return positions.shape


def places_shape(tables: Tensor, pages: Tensor, offsets: Tensor, cache: Tensor) -> tuple[int, ...]:
    capacity, _, page_size, _ = cache.shape
    if any(x.rank != 2 or x.dtype not in ("int64", "int32") for x in (tables, pages, offsets)):
        raise ValueError("the indices of a paged cache must be matrices of integers")
    if pages.shape != offsets.shape or tables.shape[0] != pages.shape[0]:
        raise ValueError("the tables, pages and offsets do not fit together")
    if not (capacity > 0 and page_size > 0 and capacity * page_size < 2**31 and tables.shape[1]):
        raise ValueError("a paged cache, and each of its tables, needs at least one page")
    return tables.shape[0], tables.shape[1] + pages.shape[1]


def attention_shape(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None, *_: Any
) -> tuple[int, ...]:
    (batch, heads, queries, dim), (kv_batch, kv_heads, keys, kv_dim) = q.shape, k.shape
    if (kv_batch, kv_dim) != (batch, dim) or v.shape[:-1] != k.shape[:-1] or (heads and heads % kv_heads):
        raise ValueError(
            f"q, k and v of shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not fit together"
        )
    _check_mask(q, keys, mask, spans)
    return batch, heads, queries, v.shape[-1]


def _check_mask(q: Tensor, keys: int, mask: Tensor | None, spans: Tensor | None) -> None:
    if mask:
        mask.broadcast_to((*q.shape[:3], keys))
        if mask.shape[-1] != keys or not spans or (spans.shape, spans.dtype) != (spans_shape(mask), "int32"):
            raise ValueError("the mask does not fit the keys, or its spans")


def cached_shape(
    q: Tensor,
    new_k: Tensor,
    new_v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Any,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *rotation: Any,
) -> list[tuple[int, ...]]:
    shape = attention_shape(q, k, v, mask, spans)
    batch, _, queries, dim = q.shape
    fits = new_k.shape == new_v.shape == (batch, k.shape[1], queries, dim) and k.shape == v.shape and k.shape[2] > 0
    if not fits or (slots.shape, slots.dtype) != ((queries,), "int32"):
        raise ValueError("the new keys, values or positions do not fit the cache")
    _check_rotation(q, *rotation)
    return [shape, k.shape, v.shape]


def paged_shape(
    q: Tensor,
    new_k: Tensor,
    new_v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Any,
    k: Tensor,
    v: Tensor,
    places: Tensor,
    *rest: Any,
) -> list[tuple[int, ...]]:
    *rotation, sinks = rest
    shape = paged_read_shape(q, k, v, mask, spans, scoring, sinks, places)
    if not new_k.shape == new_v.shape == (shape[0], k.shape[1], *shape[2:]):
        raise ValueError("the new keys or values do not fit the paged cache")
    _check_rotation(q, *rotation)
    return [shape, k.shape, v.shape]


def paged_read_shape(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Any,
    sinks: Tensor | None,
    places: Tensor,
) -> tuple[int, ...]:
    (batch, heads, queries, dim), (_, kv_heads, _, kv_dim) = q.shape, k.shape
    if k.shape != v.shape or kv_dim != dim or not k.numel or heads % kv_heads:
        raise ValueError("the queries do not fit the paged cache")
    if k.numel >= 2**32:
        raise ValueError("a paged cache must have fewer than 2**32 elements")
    if (places.rank, places.dtype) != (2, "int32") or places.shape[0] != batch or places.shape[1] <= queries:
        raise ValueError("the places do not fit the queries")
    _check_mask(q, key_count(q, k, places), mask, spans)
    if sinks:
        _check_sinks(q, sinks)
    return q.shape


def _check_rotation(
    q: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    rotated: int,
    gains: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    batch, _, queries, dim = q.shape
    if cos or sin:
        if not (cos and sin and cos.shape == sin.shape and cos.shape[-1] in (rotated, rotated // 2)):
            raise ValueError("the rotation's tables do not fit together")
        if rotated % 2 or not 0 < rotated <= dim:
            raise ValueError(f"{rotated} elements of a head of {dim} cannot be rotated")
        cos.broadcast_to((batch, 1, queries, cos.shape[-1]))
    if gains and (gains.shape != (2, dim) or gains.dtype not in FLOATS):
        raise ValueError("the weights of the norms do not fit the heads")


def shape_with_sinks(shape: Callable[..., Any], q: Tensor, *args: Any) -> Any:
    """The shapes that `shape` gives for the same op without sinks."""
    *others, sinks = args
    _check_sinks(q, sinks)
    return shape(q, *others)


def _check_sinks(q: Tensor, sinks: Tensor) -> None:
    if (1, 1, 1, 1, *sinks.shape)[-4:] != (1, q.shape[1], 1, 1) or sinks.dtype not in FLOATS:
        raise ValueError("there must be one sink for each head")


def accepts_attention(node: Node) -> str | None:
    q, k, v, mask = node["query"], node["key"], node["value"], node["attn_mask"]
    tensors = [q, k, v, *node.outputs, *(node[name] for name in CACHES if name in node.named)]
    if any(value.dtype not in FLOATS for value in tensors) or (mask and mask.dtype not in FLOATS | {"bool"}):
        return "attention takes floats, and a float or bool mask"
    if not all(
        value.rank >= 2 and isinstance(value.shape[-1], int) and 0 < value.shape[-1] <= MAX_HEAD_SIZE
        for value in (q, k, v)
    ):
        return f"the head size must be fixed, and at most {MAX_HEAD_SIZE}"
    return None


def accepts_sdpa(node: Node) -> str | None:
    if node["dropout_p"] != 0:
        return "dropout is random"
    return accepts_attention(node) if isinstance(node["scale"], int | float | None) else "its scale is not fixed"
