"""Passes that grow attention over its neighbours: repeated heads, the cache write, and the rotation of q and k."""

from typing import Any

from vk_attention.ops import ATTENTION, CACHED, SDPA, SLOTS, SPANS, Scoring
from vkcore.plugin import Graph, Node, PassContext, Value

_RESHAPES = ("aten.view.default", "aten.unsqueeze.default")
_PERMUTE = "aten.permute.default"
_ROPE = "vk.rope"  # vk-rope's op, if that plugin is there: (x, cos, sin, interleaved, rotated)


def lower_attention(graph: Graph, context: PassContext) -> int:
    """Gives each mask its spans once for all layers, and lets grouped heads share their keys."""
    spans: dict[Value, Value] = {}
    count = 0
    for node in graph.find(SDPA, ATTENTION):
        q, k, v, mask = node.args[:4]
        if not context.impl(node) or not _is_regular(q, k, v, mask):
            continue
        if node.op == SDPA:
            scale = node.args[6]
            scoring = Scoring(q.shape[-1] ** -0.5 if scale is None else scale, causal=node.args[5])
        else:
            scoring = node.args[5]
        shared_k, shared_v = _before_repeat(k), _before_repeat(v)
        k, v = (shared_k, shared_v) if shared_k.shape[1] == shared_v.shape[1] else (k, v)
        while mask and (step := mask.made_by("aten.expand.default")) and step.args[0].shape[-1:] == mask.shape[-1:]:
            mask = step.args[0]
        if mask and mask not in spans:
            spans[mask] = graph.add(SPANS, [mask], Value("int32", (*mask.shape[:-1], 4), "spans"))
        count += node.op == SDPA
        graph.edit(node, op=ATTENTION, args=(q, k, v, mask, spans.get(mask), scoring))
    return count


def _is_regular(q: Value, k: Value, v: Value, mask: Value | None) -> bool:
    if not q.rank == k.rank == v.rank == 4 or q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        return False
    heads, kv_heads = q.shape[1], k.shape[1]
    divides = isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads > 0 and heads % kv_heads == 0
    return divides and (not mask or mask.shape[-1:] == k.shape[2:3])


def _before_repeat(x: Value) -> Value:
    """The tensor of which `x` repeats each head, or `x`."""
    merge = x.made_by("aten.view.default")
    repeat = merge.args[0].made_by("aten.expand.default") if merge else None
    if not repeat or repeat.output.rank != 5:
        return x
    source = repeat.args[0]
    batch, heads, _, keys, dim = repeat.output.shape
    if source.shape != (batch, heads, 1, keys, dim) or (x.shape[0], *x.shape[2:]) != (batch, keys, dim):
        return x
    while step := source.made_by(*_RESHAPES):
        source = step.args[0]
        if source.shape == (batch, heads, keys, dim):
            return source
    return x


def fuse_cache_writes(graph: Graph, context: PassContext) -> int:
    slots: dict[Any, Value] = {}
    count = 0
    for node in graph.find(ATTENTION):
        q, k, v, *rest = node.args
        writes = _cache_write(k, q, node), _cache_write(v, q, node)
        if not writes[0] or not writes[1] or k is v or k.shape != v.shape:
            continue
        positions, capacity = writes[0].args[1][2], k.shape[2]
        if positions is not writes[1].args[1][2] or not isinstance(capacity, int) or capacity == 0:
            continue
        if (positions, capacity) not in slots:
            slots[positions, capacity] = graph.add(SLOTS, [positions, capacity], positions.like(dtype="int32"))
        (old_k, new_k), (old_v, new_v) = ((write.args[0], _rows(write)) for write in (writes[0], writes[1]))
        args = (q, new_k, new_v, *rest, old_k, old_v, slots[positions, capacity], None, None, False, 0)
        fused = graph.insert(Node(CACHED, args, (node.output.like(), k.like(), v.like())))
        for old, new in zip((node.output, k, v), fused.outputs, strict=True):
            graph.replace(old, new)
        graph.remove(node)
        count += 1
    return count


def _cache_write(cache: Value, q: Value, attention: Node) -> Node | None:
    """The node `cache[:, :, positions] = rows` that makes `cache`, if it has a row for each query."""
    write = cache.made_by("aten.index_put.default")
    if not write or cache.users.keys() != {attention} or attention.inputs.count(cache) != 1:
        return None
    _, indices, _, accumulate = write.args
    if (
        accumulate
        or len(indices) < 3
        or [index is not None for index in (*indices, None)][:4] != [False, False, True, False]
    ):
        return None
    positions = indices[2]
    is_plain = positions.dtype in ("int64", "int32") and positions.shape == q.shape[2:3]
    return write if is_plain and _rows(write).shape == (*cache.shape[:2], q.shape[2], cache.shape[3]) else None


def _rows(write: Node) -> Value:
    """What an index_put stores, with any leading axes of size 1 that indexed assignment dropped from it."""
    rows = write.args[2]
    source = rows
    while source.rank != 4 and (step := source.made_by(*_RESHAPES)):
        source = step.args[0]
    return source if source.shape == (1,) * (4 - rows.rank) + rows.shape else rows


def fuse_rotations(graph: Graph, context: PassContext) -> int:
    count = 0
    for node in graph.find(CACHED):
        found = [_rotation(graph, node, value) for value in node.args[:2]]
        if not found[0] or not found[1] or node.args[9] is not None:
            continue
        (q_rope, order), (k_rope, k_order) = found[0], found[1]
        cos, sin = q_rope.args[1:3]
        if q_rope.args[1:] != k_rope.args[1:] or order != k_order or cos.shape != sin.shape:
            continue
        if (order and cos.rank != 4) or (1, 1, 1, *cos.shape)[-4:][order[1] if order else 1] != 1:
            continue  # the angles differ between heads
        tensors = [q_rope.args[0], k_rope.args[0], cos, sin]
        if order:
            tensors = [
                graph.add(_PERMUTE, [x, order], x.like(shape=[x.shape[axis] for axis in order])) for x in tensors
            ]
        graph.edit(node, args=(*tensors[:2], *node.args[2:9], *tensors[2:], *q_rope.args[3:]))
        count += 1
    return count


def _rotation(graph: Graph, attention: Node, value: Value) -> tuple[Node, tuple[int, ...]] | None:
    """The rope that makes `value` for `attention` alone, and the order of a transpose in between."""
    user, order = attention, ()
    if (step := value.made_by(_PERMUTE)) and graph.sole_user(value) is user and step.args[1][-1] % 4 == 3:
        user, value, order = step, step.args[0], tuple(axis % 4 for axis in step.args[1])
    rope = value.made_by(_ROPE)
    return (rope, order) if rope and graph.sole_user(value) is user else None
