"""Merges the RMS norms of each query head and each key head into cached attention."""

import numpy as np

from vk_attention.kernels import build_cached
from vk_attention.ops import CACHED, NORMED, PAGED
from vkcore.plugin import Graph, Node, PassContext, Trait, Value

_PERMUTE = "aten.permute.default"


def fuse_head_norms(graph: Graph, context: PassContext) -> int:
    norms, count = context.ops_with(Trait.RMS_NORM), 0
    for node in graph.find(CACHED, PAGED):
        impl, paths = context.impl(node), [_path_to_norm(graph, node, node[name], norms) for name in ("query", "key")]
        if not impl or impl.build is not build_cached or not all(paths) or node["query"] is node["key"]:
            continue  # Another plugin's kernel for this op keeps its nodes.
        of_query, of_key = (path[0] for path in paths)
        weights = of_query["weight"], of_key["weight"]
        if of_query["eps"] != of_key["eps"] or any(weight and not weight.is_constant for weight in weights):
            continue
        gains = np.ones((2, node["query"].shape[-1]), np.float32)
        for row, weight in zip(gains, weights, strict=True):
            row[:] = weight.data if weight else 1
        args = {"gains": Value.constant(gains, "head_norms"), "eps": of_query["eps"]}
        views = []
        for name, (norm, *permutes) in zip(("query", "key"), paths, strict=True):
            args[name] = norm["x"]
            for step in permutes:
                views.append(step.copy(source=args[name], outputs=(step.output.like(dtype=args[name].dtype),)))
                args[name] = views[-1].output
        op = NORMED if node.op == CACHED else PAGED
        if all(map(context.impl, [*views, node.copy(op=op, args=args)])):
            for view in views:
                graph.insert(view)
            graph.edit(node, op=op, args=args)
            count += 1
    return count


def _path_to_norm(graph: Graph, user: Node, value: Value, norms: frozenset[str]) -> list[Node]:
    """The norm that makes `value` for `user` alone, and then the transposes that follow it. Empty if there is none."""
    step = value.made_by(_PERMUTE, *norms) if graph.sole_user(value) is user else None
    if not step or step.op in norms:
        return [step] if step else []
    keeps_heads = (step["dims"][-1] + 1) % value.rank == 0
    earlier = _path_to_norm(graph, step, step.source, norms) if keeps_heads else []
    return earlier and [*earlier, step]
