"""Gives [batch, dim] to ops that prefer a matrix, such as 4-bit linear layers, where a model has [batch, 1, dim]."""

from collections.abc import Iterator

from vkcore.plugin import Graph, Node, Pass, PassContext, Trait, Value, hookimpl, map_values

VKCORE_API = 1
_ACTIVATIONS = ("aten.relu.default", "aten.gelu.default")
_SQUEEZE, _UNSQUEEZE = "aten.squeeze.dims", "aten.unsqueeze.default"


def squeeze_linears(graph: Graph, context: PassContext) -> int:
    """Squeezes the input of each op that prefers a matrix, and keeps it squeezed through the activations after it.

    Nodes are visited producers first. A node therefore finds the squeezed form of its input already there, and an
    unsqueeze is never followed by a squeeze.
    """
    wanting = context.ops_with(Trait.PREFERS_MATRIX)
    squeezed: dict[Value, Value] = {}
    results: set[Value] = set()
    for node in graph.find(*wanting, *_ACTIVATIONS):
        x = node.source
        is_wanted = x in results or (node.op in wanting and _is_squeezable(x))
        if is_wanted and len(node.outputs) == 1 and (result := _rewrite(graph, context, node, squeezed)):
            results.add(result)
    return len(results)


def _is_squeezable(x: Value) -> bool:
    """Whether `x` is [batch, 1, dim] with a batch above 1. A dynamic batch counts as above 1."""
    return x.rank == 3 and x.shape[1] == 1 and x.shape[0] not in (0, 1)


def _rewrite(graph: Graph, context: PassContext, node: Node, squeezed: dict[Value, Value]) -> Value | None:
    """Run `node` on squeezed inputs. Returns its result in the old shape, or None if nothing was changed."""
    reshapes = context.ops_with(Trait.RESHAPE)
    squeezes: dict[Value, Node] = {}

    def squeeze(x: Value) -> Value:
        if x.rank < 3:  # This is an operand of the epilogue, and it broadcasts against either shape.
            return x
        if x in squeezed:
            return squeezed[x]
        if (reshape := x.made_by(*reshapes)) and reshape.source.shape == x.shape[::2]:
            return reshape.source
        return squeezes.setdefault(x, Node(_SQUEEZE, {"self": x, "dim": (1,)}, (x.like(shape=x.shape[::2]),))).output

    y = node.output
    x, epilogue = map_values((node.source, node.epilogue), squeeze)
    inner = node.copy(source=x, epilogue=epilogue, outputs=(y.like(shape=y.shape[::2]),))
    unsqueeze = Node(_UNSQUEEZE, {"self": inner.output, "dim": 1}, (y.like(),))
    added = [*squeezes.values(), inner, unsqueeze]
    if not all(map(context.impl, added)):
        return None  # A view that ran on the CPU would split the GPU partition in two.
    for new in added:
        graph.insert(new)
    for user in list(y.users):
        if user.op in reshapes and user.output.shape == inner.output.shape:
            graph.replace(user.output, inner.output)  # The model squeezes the result itself.
    graph.replace(y, unsqueeze.output)
    squeezed |= {value: view.output for value, view in squeezes.items()} | {unsqueeze.output: inner.output}
    return unsqueeze.output


@hookimpl
def vk_pass() -> Iterator[Pass]:
    # It runs after the "fuse" phase, because a view between a layer and its neighbours would keep them from fusing.
    yield Pass("squeeze", squeeze_linears, phase="finalize", before=["prepack"])
