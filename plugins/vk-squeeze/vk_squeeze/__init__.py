"""Runs 4-bit linear layers on [batch, dim] where the model gives them [batch, 1, dim]."""

from collections.abc import Iterator

from vkcore.plugin import Graph, Node, Pass, PassContext, Value, hookimpl, map_values

VKCORE_API = 1
_LINEAR = "vk.linear4bit"
_ACTIVATIONS = ("aten.relu.default", "aten.gelu.default")
_SQUEEZE, _UNSQUEEZE = "aten.squeeze.dims", "aten.unsqueeze.default"
_RESHAPES = (_SQUEEZE, _UNSQUEEZE, "aten.squeeze.dim", "aten.view.default")


def squeeze_linears(graph: Graph, context: PassContext) -> int:
    """Producers come first, so a node finds its input's squeezed form already there, and no pair is ever made."""
    squeezed: dict[Value, Value] = {}
    results: set[Value] = set()
    for node in graph.find(_LINEAR, *_ACTIVATIONS):
        x = node.args[0]
        is_wanted = x in results or (node.op == _LINEAR and _is_squeezable(x))
        if is_wanted and (result := _rewrite(graph, context, node, squeezed)):
            results.add(result)
    return len(results)


def _is_squeezable(x: Value) -> bool:
    """A dynamic batch counts as above 1."""
    return x.rank == 3 and x.shape[1] == 1 and x.shape[0] not in (0, 1)


def _rewrite(graph: Graph, context: PassContext, node: Node, squeezed: dict[Value, Value]) -> Value | None:
    """Run `node` on squeezed inputs. Returns its result, unsqueezed for those who still need that."""
    squeezes: dict[Value, Node] = {}

    def squeeze(x: Value) -> Value:
        if x.rank < 3:  # an epilogue's operand that broadcasts against either shape
            return x
        if x in squeezed:
            return squeezed[x]
        if (reshape := x.made_by(*_RESHAPES)) and reshape.args[0].shape == x.shape[::2]:
            return reshape.args[0]
        return squeezes.setdefault(x, Node(_SQUEEZE, (x, (1,)), (x.like(shape=x.shape[::2]),))).output

    y = node.output
    x, epilogue = map_values((node.args[0], node.epilogue), squeeze)
    inner = Node(node.op, (x, *node.args[1:]), (y.like(shape=y.shape[::2]),), node.norm, epilogue, node.scope)
    unsqueeze = Node(_UNSQUEEZE, (inner.output, 1), (y.like(),))
    added = [*squeezes.values(), inner, unsqueeze]
    if not all(map(context.impl, added)):
        return None  # a view on the CPU would split the partition
    for new in added:
        graph.insert(new)
    for user in list(y.users):
        if user.op in _RESHAPES and user.output.shape == inner.output.shape:
            graph.replace(user.output, inner.output)  # the model squeezes it too
    graph.replace(y, unsqueeze.output)
    squeezed |= {value: view.output for value, view in squeezes.items()} | {unsqueeze.output: inner.output}
    return unsqueeze.output


@hookimpl
def vk_pass() -> Iterator[Pass]:
    # After the "fuse" phase: a view between a linear layer and its neighbours would keep them from being fused.
    yield Pass("squeeze", squeeze_linears, phase="finalize", before=["prepack"])
