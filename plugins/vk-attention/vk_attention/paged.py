"""Merges a paged KV cache into the attention that reads it, so that no sequence's keys are gathered into a copy.

In PyTorch such a cache is `pool`, [pages, heads, page size, head size], and a step over it reads:

    pool[pages, :, offsets] = rows.transpose(1, 2)
    keys = pool[tables].transpose(1, 2).flatten(2, 3)
"""

from typing import Any, NamedTuple

from vk_attention.ops import ATTENTION, PAGED, PAGED_READ, PLACES, WITH_SINKS
from vkcore.plugin import Dim, Graph, Node, PassContext, Trait, Value

_PERMUTE = "aten.permute.default"


class _Access(NamedTuple):
    pool: Value  # before the write
    written: Value  # after it
    rows: Value  # [batch, queries, heads, head size]
    indices: tuple[Value, Value, Value]  # the tables, pages and offsets
    is_private: bool  # whether this attention alone reads what was written


def fuse_paged_caches(graph: Graph, context: PassContext) -> int:
    places: dict[Any, Value] = {}
    reshapes, count = context.ops_with(Trait.RESHAPE), 0
    for node in graph.find(ATTENTION, WITH_SINKS):
        k, v = (_access(graph, node, node[name], reshapes) for name in ("key", "value"))
        if not k or not v or k.written is v.written or k.indices != v.indices or k.pool.shape != v.pool.shape:
            continue
        if 0 in k.pool.shape:
            continue
        key = (*k.indices, k.pool.shape[0], k.pool.shape[2])
        if key not in places:
            (batch, width), (_, queries) = k.indices[0].shape, k.indices[1].shape
            result = Value("int32", (batch, _sum(width, queries)), "places")
            places[key] = graph.add(PLACES, (*k.indices, k.pool), result)
        args = {"sinks": None} | node.named | {"places": places[key]}
        count += 1
        if not (k.is_private and v.is_private):  # Several layers share this cache, so its write stays a step apart.
            graph.edit(node, op=PAGED_READ, args=args | {"key": k.written, "value": v.written})
            continue
        args |= {"key": _heads_first(graph, k.rows), "value": _heads_first(graph, v.rows)}
        args |= {"key_cache": k.pool, "value_cache": v.pool}
        args |= {"cos": None, "sin": None, "interleaved": False, "rotated": 0, "gains": None, "eps": 0.0}
        replaced = (node.output, k.written, v.written)
        fused = graph.insert(Node(PAGED, args, tuple(value.like() for value in replaced)))
        for old, new in zip(replaced, fused.outputs, strict=True):
            graph.replace(old, new)
        graph.remove(node)
    return count


def _access(graph: Graph, attention: Node, keys: Value, reshapes: frozenset[str]) -> _Access | None:
    """The write and the read of a pool that make `keys`."""
    between = [keys]
    while step := between[-1].made_by(*reshapes):
        between.append(step.source)
    transpose = between[-1].made_by(_PERMUTE)
    if not transpose or [axis % 5 for axis in transpose["dims"]] != [0, 2, 1, 3, 4]:
        return None
    read = transpose.source.made_by("aten.index.Tensor")
    write = read and read.source.made_by("aten.index_put.default")
    if not read or not write or write["accumulate"] or write.output.rank != 4:
        return None
    if _indexed_axes(read) != [0] or _indexed_axes(write) != [0, 2]:
        return None
    indices = tables, pages, offsets = read["indices"][0], write["indices"][0], write["indices"][2]
    (batch, _, queries, _), (_, heads, _, dim) = attention["query"].shape, write.output.shape
    fits = pages.shape == offsets.shape == (batch, queries) and tables.rank == 2 and tables.shape[0] == batch
    fits &= write["values"].shape == (batch, queries, heads, dim) and (keys.shape[1], keys.shape[3]) == (heads, dim)
    if not fits or any(index.dtype not in ("int64", "int32") for index in indices):
        return None
    is_private = attention.inputs.count(keys) == len(write.output.users) == 1
    is_private &= all(map(graph.sole_user, [*between, read.output]))
    return _Access(write["self"], write.output, write["values"], indices, is_private)


def _indexed_axes(node: Node) -> list[int]:
    return [axis for axis, index in enumerate(node["indices"]) if index is not None]


def _heads_first(graph: Graph, rows: Value) -> Value:
    """`rows` with its heads ahead of its queries. If a transpose made it, this undoes that, for later passes' sake."""
    order = (0, 2, 1, 3)
    if (step := rows.made_by(_PERMUTE)) and tuple(axis % 4 for axis in step["dims"]) == order:
        return step.source
    return graph.add(_PERMUTE, {"self": rows, "dims": order}, rows.like(shape=[rows.shape[axis] for axis in order]))


def _sum(a: int | Dim, b: int | Dim) -> int | Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    one, other = (size.example if isinstance(size, Dim) else size for size in (a, b))
    return Dim(f"{a} + {b}", None if one is None or other is None else one + other)
