"""Dispatches for attention, with and without a cache."""

import math
from typing import Any

from vk_attention.many_queries import attend_many
from vk_attention.ops import Scoring, key_count, spans_shape
from vkcore.plugin import TYPE_CODES, Call, Part, Shader, Tensor

MASK_SPANS, CACHE_SLOTS, PAGE_PLACES, CACHE_WRITE, ATTEND_ONE = (
    Shader(__file__, name) for name in ("mask_spans", "cache_slots", "page_places", "cache_write", "attend_one")
)
_HEADS_LAST = (0, 2, 1, 3)  # The result is stored in this order of axes, so the output projection needs no copy.
# attend_one.comp has 256 threads. Four of them share a key, and each of a head's elements needs one.
_KEYS_PER_PASS, _WIDEST_SINGLE_HEAD = 64, 256


def build_spans(call: Call, mask: Tensor) -> Tensor:
    spans = call.empty(spans_shape(mask), "int32")
    reads, params = {"mask": call.dense(mask)}, {"keys": mask.shape[-1]}
    constants = {"AHEAD": call.features.tuning.attention.mask_loads_in_flight}
    call.dispatch(
        MASK_SPANS, groups=spans.numel // 4, reads=reads, writes={"spans": spans}, params=params, constants=constants
    )
    return spans


def build_slots(call: Call, positions: Tensor, capacity: int) -> Tensor:
    slots = call.empty(positions.shape, "int32")
    call.dispatch(
        CACHE_SLOTS,
        threads=positions.numel,
        reads={"positions": call.dense(positions)},
        writes={"slots": slots},
        params={"count": positions.numel, "capacity": capacity},
        fault=f"position {{}} is out of range: the cache holds {capacity} positions",
    )
    return slots


def build_places(call: Call, tables: Tensor, pages: Tensor, offsets: Tensor, cache: Tensor) -> None:
    (batch, width), (capacity, _, page_size, _), places = tables.shape, cache.shape, call.output()
    if places.dtype != "int32":
        raise ValueError("the places must be int32")
    call.dispatch(
        PAGE_PLACES,
        threads=places.numel,
        reads={"tables": call.dense(tables), "pages": call.dense(pages), "offsets": call.dense(offsets)},
        writes={"places": places},
        params={
            "batch": batch,
            "width": width,
            "queries": pages.shape[1],
            "capacity": capacity,
            "page_size": page_size,
        },
        fault=f"index {{}} is out of range: the cache has {capacity} pages of {page_size} rows",
    )


def build_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None, scoring: Any, *rest: Any
) -> None:
    attend(call, q, k, v, mask, spans, Scoring(*scoring), call.output(order=_HEADS_LAST), *rest)


def attend(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Scoring,
    y: Tensor,
    sinks: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """Write attention's result into `y`, which must be stored as [batch, queries, heads, head size].

    With `places`, `k` and `v` are paged caches.
    """
    if places:
        k, v, places = call.dense(k), call.dense(v), call.dense(places)
    common = _scoring_part(call, q, k, mask, spans, scoring, y, sinks, places)
    if _takes_one(q, v) and k.numel:
        is_regular = k.shape[0] == 1 or k.strides[0] == math.prod(k.shape[1:])
        # The step between keys is a constant of the shader, so it must not vary with their count.
        if not (is_regular and k.strides == v.strides and k.is_aligned(8) and v.is_aligned(8)):
            k, v = call.dense(k), call.dense(v)
        unused = dict.fromkeys(("new_k", "new_v", "cosines", "sines", "gains"))
        old = Part(reads={"k": k, "v": v, "slots": places, **unused}, constants={"ALIGNED": True})
        _attend_one(call, q, k, key_count(q, k, places), mask, [common, old])
    else:
        attend_many(call, q, k, v, y, common, places)


def build_cached(
    call: Call,
    q: Tensor,
    new_k: Tensor,
    new_v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Any,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    rotated: int,
    gains: Tensor | None = None,
    eps: float = 0.0,
    sinks: Tensor | None = None,
) -> None:
    """The caches are paged if `slots` has a row for each sequence, as the result of PLACES does."""
    k, v, y, slots = call.updated(k, 1), call.updated(v, 2), call.output(order=_HEADS_LAST), call.dense(slots)
    (batch, heads, queries, dim), places = q.shape, slots if slots.rank == 2 else None
    keys = key_count(q, k, places)
    new = Part(reads={"slots": slots, "cosines": None, "sines": None}, writes={"k": k, "v": v})
    new.reads["gains"], new.constants["EPS"] = gains and call.dense(gains), float(eps)
    table_batches, _, table_queries, _ = (1, 1, 1, *cos.shape)[-4:] if cos else (1, 1, 1, 1)
    batch_step, query_step = table_queries * (table_batches > 1), int(table_queries > 1)
    if cos and sin:
        new.reads |= {"cosines": call.dense(cos), "sines": call.dense(sin)}
        new.constants |= {"ROTATED": rotated, "ANGLES": cos.shape[-1], "INTERLEAVED": bool(interleaved)}
    new.constants["ALIGNED"] = dim % 4 == 0 and not (cos and rotated % 8)
    # With pages, one sequence may read the row that another writes, so a batch needs a barrier between the two.
    if _takes_one(q, v) and (batch == 1 or not places):
        (new_k, k_step), (new_v, v_step) = _packed_heads(call, new_k), _packed_heads(call, new_v)
        new.reads |= {"new_k": new_k, "new_v": new_v}
        new.constants |= {"NEW_K_STEP": k_step, "NEW_V_STEP": v_step, "TABLE_STEP": batch_step}
        common = _scoring_part(call, q, k, mask, spans, Scoring(*scoring), y, sinks, places)
        _attend_one(call, q, k, keys, mask, [common, new], guarded=True)
        return
    q, new_k, new_v = (x if x.is_aligned(1 if dim % 4 else 4) else call.dense(x) for x in (q, new_k, new_v))
    rotated_heads, dtype = heads if cos or gains else 0, "float16" if k.dtype == "float16" else "float32"
    rotated_q = call.empty(q.shape, dtype, _HEADS_LAST) if rotated_heads else None
    count = batch * queries * (rotated_heads + 2 * k.shape[1])
    quads = -(-dim // (4 * call.features.tuning.attention.written_quads))
    lanes = min(1 << (quads - 1).bit_length(), call.features.subgroup_size)
    call.dispatch(
        CACHE_WRITE,
        threads=count * lanes,
        reads={"q": rotated_q and q, "new_k": new_k, "new_v": new_v},
        writes={"rotated_q": rotated_q},
        params={
            "strides": [*q.strides, *new_k.strides, *new_v.strides],
            "count": count,
            "queries": queries,
            "keys": keys,
            "table_batch_step": batch_step,
            "table_query_step": query_step,
        },
        constants={"HEADS": rotated_heads, "KV_HEADS": k.shape[1], "DIM": dim, "HEAD_LANES": lanes},
        parts=[new, Part(constants=_page_constants(k, places))],
        guarded=True,
    )
    if y.numel:
        attend(call, rotated_q or q, k, v, mask, spans, Scoring(*scoring), y, sinks, places)


def build_cached_with_sinks(call: Call, *args: Any) -> None:
    *others, sinks = args
    build_cached(call, *others, sinks=sinks)  # type: ignore[misc]


def _scoring_part(
    call: Call,
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Scoring,
    y: Tensor,
    sinks: Tensor | None,
    places: Tensor | None,
) -> Part:
    """The arguments of scores.glsl, and the constants of pages.glsl."""
    mask_sizes = (1, 1, 1, *mask.shape)[-4:-1] if mask else (1, 1, 1)
    logits = {name: call.dense(x) for name, x in (("MASK_TYPE", mask), ("SINKS_TYPE", sinks)) if x}
    return Part(
        reads={"logits": list(logits.values()) or None, "spans": mask and spans and call.dense(spans)},
        writes={"y": y},
        params={"keys": key_count(q, k, places)},
        constants={
            **_page_constants(k, places),
            **{name: TYPE_CODES[x.dtype] for name, x in logits.items()},
            "MASK_AXES": sum(bit for bit, size in zip((4, 2, 1), mask_sizes, strict=True) if size > 1),
            "CAUSAL": bool(scoring.causal),
            "ZERO_IF_HIDDEN": bool(scoring.zero_if_hidden) or not k.shape[2],  # With no keys PyTorch gives zeros.
            "SCALE": float(scoring.scale),
            "SOFTCAP": float(scoring.softcap),
            "HEADS": q.shape[1],
            "KV_HEADS": k.shape[1],
            "DIM": q.shape[3],
        },
    )


def _page_constants(k: Tensor, places: Tensor | None) -> dict[str, int]:
    return {"PAGE": k.shape[2], "PAGES": k.shape[0]} if places else {"PAGE": 0}


def _takes_one(q: Tensor, v: Tensor) -> bool:
    """Whether the kernel for a single query can be used."""
    return q.shape[2] == 1 and q.shape[3] == v.shape[3] <= _WIDEST_SINGLE_HEAD and q.shape[3] % 8 == 0


def _packed_heads(call: Call, x: Tensor) -> tuple[Tensor, int]:
    """`x`, of shape [batch, heads, 1, dim], with each batch's heads side by side, and the step between batches."""
    x = x if x.narrow(0, 0, 1).is_dense and x.is_aligned(4) else call.dense(x)
    return x, x.strides[0] * (x.shape[0] > 1)


def _decode_shape(call: Call, batch: int, heads: int, group: int, key_bytes: int, keys: int) -> tuple[int, int, int]:
    """For a single query: the heads of a workgroup, the passes of a tile, and how many workgroups share the keys."""
    tuned, compute_units = call.features.tuning.attention, call.features.compute_units
    most = int(batch * heads * tuned.most_splits / (tuned.sharing_groups_per_unit * compute_units))
    most = min(most, tuned.most_shared_heads)
    own_heads = max(count for count in range(1, max(most, 1) + 1) if group % count == 0)
    units = batch * heads // own_heads
    passes = tuned.passes if key_bytes <= tuned.passes_key_bytes and units <= compute_units else 1
    resident = tuned.crowded_groups_per_unit if own_heads == tuned.most_shared_heads else tuned.groups_per_unit
    wanted = min(-(-keys // (_KEYS_PER_PASS * passes)), resident * compute_units // units, tuned.most_splits)
    # The splits are a power of two, so that a growing cache needs few pipelines.
    return own_heads, passes, 1 << max(wanted.bit_length() - 1, 0)


def _attend_one(
    call: Call, q: Tensor, k: Tensor, keys: int, mask: Tensor | None, parts: list[Part], guarded: bool = False
) -> None:
    batch, heads, _, dim = q.shape
    has_mask_per_head = mask and mask.rank > 2 and mask.shape[-3] > 1
    own_heads, passes, splits = _decode_shape(
        call, batch, heads, 1 if has_mask_per_head else heads // k.shape[1], dim * k.itemsize, keys
    )
    units = batch * heads // own_heads
    q, q_step = _packed_heads(call, q)
    partials = call.empty([units * splits, own_heads, dim + 4], "float32") if splits > 1 else None
    call.dispatch(
        ATTEND_ONE,
        groups=units * splits,
        reads={"q": q},
        writes={"scratch": partials and [partials, call.counters(units)]},
        params={"head_step": k.strides[1]},
        constants={
            "KEY_STEP": k.strides[2],
            "Q_STEP": q_step,
            "OWN_HEADS": own_heads,
            "PASSES": passes,
            "SPLITS": splits,
            "UNITS": units if splits > 1 else 1,
            "HEAD_LANES": call.features.subgroup_size,
        },
        parts=parts,
        guarded=guarded,
    )
