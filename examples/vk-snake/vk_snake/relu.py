"""A kernel for an op that vk-aten also has, and a pass."""

from vkcore.plugin import Call, Graph, PassContext, Shader, Tensor

OP = "aten.relu.default"
SHADER = Shader(__file__, "relu")


def build(call: Call, x: Tensor) -> None:
    call.dispatch(
        SHADER, threads=x.numel, reads={"x": call.dense(x)}, writes={"y": call.output()}, params={"count": x.numel}
    )


def drop_repeats(graph: Graph, context: PassContext) -> int:
    """relu(relu(x)) is relu(x)."""
    if context.options["keep_repeated_relu"]:
        return 0
    repeats = [node for node in graph.find(OP) if node.args[0].made_by(OP)]
    for node in repeats:
        graph.replace(node.output, node.args[0])
    return len(repeats)
