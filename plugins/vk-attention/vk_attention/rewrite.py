"""Passes that merge neighbouring ops into attention: repeated heads, cache writes, and rotary embeddings."""

from typing import Any

from vk_attention.ops import (
    ATTENTION,
    CACHED,
    CACHED_WITH_SINKS,
    PAGED,
    ROTATION,
    SDPA,
    SLOTS,
    SPANS,
    WITH_SINKS,
    Scoring,
)
from vkcore.plugin import Graph, Node, PassContext, Trait, Value

_PERMUTE, _EXPAND = "aten.permute.default", "aten.expand.default"
_LEAST_FACTOR = 1 / 32  # A smaller factor on the query may be what keeps it within the range of halves.


def lower_attention(graph: Graph, context: PassContext) -> int:
    """Computes each mask's spans once for all layers, and lets grouped heads share their keys instead of copies.

    A factor on the query joins the scale of the scores.
    """
    spans: dict[Value, Value] = {}
    widened: dict[Value, Value] = {}
    reshapes = context.ops_with(Trait.RESHAPE)
    count = 0
    for node in graph.find(SDPA, ATTENTION, WITH_SINKS):
        q, k, v, mask = node["query"], node["key"], node["value"], node["attn_mask"]
        if not context.impl(node) or not _is_regular(q, k, v, mask):
            continue
        if node.op == SDPA:
            scoring = Scoring(q.shape[-1] ** -0.5 if node["scale"] is None else node["scale"], causal=node["is_causal"])
        else:
            scoring = Scoring(*node["scoring"])
        if scaling := _scaling(graph, node, q, reshapes):
            scoring = scoring._replace(scale=scoring.scale * scaling["other"])
            graph.replace(scaling.output, scaling.source)
        shared_k, shared_v = _before_repeat(k, reshapes), _before_repeat(v, reshapes)
        k, v = (shared_k, shared_v) if shared_k.shape[1] == shared_v.shape[1] else (k, v)
        while mask and (step := mask.made_by(_EXPAND)) and step.source.shape[-1:] == mask.shape[-1:]:
            mask = step.source
        if mask and (step := mask.made_by(_EXPAND)) and isinstance(keys := mask.shape[-1], int):
            # Each layer makes the mask dense, so it is repeated only along the keys.
            source = step.source
            if source not in widened:
                size = (*[-1] * len(source.shape[:-1]), keys)
                shape = (*source.shape[:-1], keys)
                widened[source] = graph.add(
                    _EXPAND, step.named | {"self": source, "size": size}, mask.like(shape=shape)
                )
            mask = widened[source]
        if mask and mask not in spans:
            spans[mask] = graph.add(SPANS, {"mask": mask}, Value("int32", (*mask.shape[:-1], 4), "spans"))
        count += node.op == SDPA
        args = {"key": k, "value": v, "attn_mask": mask, "spans": spans.get(mask), "scoring": scoring}
        graph.edit(node, op=ATTENTION if node.op == SDPA else node.op, args=args)
    return count


def _scaling(graph: Graph, attention: Node, q: Value, reshapes: frozenset[str]) -> Node | None:
    """The node that multiplies `q` by a number for this attention alone, which can join the scale of the scores."""
    user = attention
    while attention.inputs.count(attention["query"]) == 1 and graph.sole_user(q) is user:
        if step := q.made_by(_PERMUTE, *reshapes):
            user, q = step, step.source
            continue
        step = q.made_by("aten.mul.Tensor", "aten.mul.Scalar")
        is_number = step and isinstance(step["other"], float) and _LEAST_FACTOR <= step["other"] <= 1
        return step if step and is_number and step.source.dtype == q.dtype else None
    return None


def _is_regular(q: Value, k: Value, v: Value, mask: Value | None) -> bool:
    """Whether q, k and v have four axes and need no broadcasting, apart from query heads that share a key head."""
    if not q.rank == k.rank == v.rank == 4 or q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        return False
    heads, kv_heads = q.shape[1], k.shape[1]
    divides = isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads > 0 and heads % kv_heads == 0
    return divides and (not mask or mask.shape[-1:] == k.shape[2:3])


def _before_repeat(x: Value, reshapes: frozenset[str]) -> Value:
    """If `x` repeats each head of another tensor, that tensor. Otherwise `x` itself."""
    merge = x.made_by(*reshapes)
    repeat = merge.source.made_by(_EXPAND) if merge else None
    if not repeat or repeat.output.rank != 5:
        return x
    source = repeat.source
    batch, heads, _, keys, dim = repeat.output.shape
    if source.shape != (batch, heads, 1, keys, dim) or (x.shape[0], *x.shape[2:]) != (batch, keys, dim):
        return x
    while step := source.made_by(*reshapes):
        source = step.source
        if source.shape == (batch, heads, keys, dim):
            return source
    return x


def fuse_cache_writes(graph: Graph, context: PassContext) -> int:
    """Merges the writes to a key cache and a value cache into the attention that reads them."""
    slots: dict[Any, Value] = {}
    # A cache's length may be dynamic, if the graph has a scalar that holds it.
    sizes: dict[Any, Value] = {value.size: value for value in graph.values() if value.size and not value.producer}
    reshapes = context.ops_with(Trait.RESHAPE)
    count = 0
    for node in graph.find(ATTENTION, WITH_SINKS):
        q, k, v = node["query"], node["key"], node["value"]
        k_write, v_write = _cache_write(k, q, node, reshapes), _cache_write(v, q, node, reshapes)
        if not k_write or not v_write or k is v or k.shape != v.shape:
            continue
        positions, capacity = _positions(k_write), sizes.get(k.shape[2], k.shape[2])
        if positions is not _positions(v_write) or not isinstance(capacity, int | Value) or capacity == 0:
            continue
        if (positions, capacity) not in slots:
            args: dict[str, Any] = {"positions": positions, "capacity": capacity}
            slots[positions, capacity] = graph.add(SLOTS, args, positions.like(dtype="int32"))
        args = node.named | {
            "key": _rows(k_write, reshapes),
            "value": _rows(v_write, reshapes),
            "key_cache": k_write["self"],
            "value_cache": v_write["self"],
            "slots": slots[positions, capacity],
            "cos": None,
            "sin": None,
            "interleaved": False,
            "rotated": 0,
        }
        op = CACHED if node.op == ATTENTION else CACHED_WITH_SINKS
        fused = graph.insert(Node(op, args, (node.output.like(), k.like(), v.like())))
        for old, new in zip((node.output, k, v), fused.outputs, strict=True):
            graph.replace(old, new)
        graph.remove(node)
        count += 1
    return count


def _cache_write(cache: Value, q: Value, attention: Node, reshapes: frozenset[str]) -> Node | None:
    """The node `cache[:, :, positions] = rows` that makes `cache`, if it writes one row for each query."""
    write = cache.made_by("aten.index_put.default")
    if not write or cache.users.keys() != {attention} or attention.inputs.count(cache) != 1:
        return None
    indexed_axes = [axis for axis, index in enumerate(write["indices"]) if index is not None]
    if write["accumulate"] or indexed_axes != [2]:
        return None
    positions = _positions(write)
    is_plain = positions.dtype in ("int64", "int32") and positions.shape == q.shape[2:3]
    has_whole_rows = _rows(write, reshapes).shape == (*cache.shape[:2], q.shape[2], cache.shape[3])
    return write if is_plain and has_whole_rows else None


def _positions(write: Node) -> Value:
    """The indices of a cache write along the sequence axis."""
    return write["indices"][2]


def _rows(write: Node, reshapes: frozenset[str]) -> Value:
    """What a cache write stores. Indexed assignment drops leading axes of size 1, so this looks for them again."""
    rows = source = write["values"]
    while source.rank != 4 and (step := source.made_by(*reshapes)):
        source = step.source
    return source if source.shape == (1,) * (4 - rows.rank) + rows.shape else rows


def fuse_rotations(graph: Graph, context: PassContext) -> int:
    """Merges the rotary embeddings of the query and the new key into cached attention, whichever plugin made them."""
    rotations = context.ops_with(Trait.ROTARY_EMBEDDING)
    count = 0
    for node in graph.find(CACHED, CACHED_WITH_SINKS, PAGED):
        of_query, of_key = (_rotation(graph, node, node[name], rotations) for name in ("query", "key"))
        if not of_query or not of_key or node["cos"] is not None:
            continue
        (q_rotation, order), (k_rotation, k_order) = of_query, of_key
        rotation = {name: q_rotation[name] for name in ROTATION}
        cos, sin = rotation["cos"], rotation["sin"]
        if any(k_rotation[name] != rotation[name] for name in ROTATION) or order != k_order or cos.shape != sin.shape:
            continue
        if (order and cos.rank != 4) or (1, 1, 1, *cos.shape)[-4:][order[1] if order else 1] != 1:
            continue  # The kernel cannot use angles that differ between heads.
        tensors = {"query": q_rotation["x"], "key": k_rotation["x"], "cos": cos, "sin": sin}
        if order:
            tensors = {name: _permuted(graph, x, order) for name, x in tensors.items()}
        if context.impl(node.copy(args=rotation | tensors)):
            graph.edit(node, args=rotation | tensors)
            count += 1
    return count


def _permuted(graph: Graph, x: Value, order: tuple[int, ...]) -> Value:
    return graph.add(_PERMUTE, {"self": x, "dims": order}, x.like(shape=[x.shape[axis] for axis in order]))


def _rotation(
    graph: Graph, attention: Node, value: Value, rotations: frozenset[str]
) -> tuple[Node, tuple[int, ...]] | None:
    """The rotary embedding that makes `value` for `attention` alone, and the axes of any transpose between them."""
    user, order = attention, ()
    if (step := value.made_by(_PERMUTE)) and graph.sole_user(value) is user and step["dims"][-1] % 4 == 3:
        user, value, order = step, step.source, tuple(axis % 4 for axis in step["dims"])
    rotation = value.made_by(*rotations)
    return (rotation, order) if rotation and graph.sole_user(value) is user else None
