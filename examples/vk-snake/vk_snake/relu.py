"""A kernel that takes the place of vk-aten's ReLU, and a pass that removes repeated ReLUs."""

from vkcore.plugin import Call, Graph, PassContext, Shader, Tensor

OP = "aten.relu.default"
SHADER = Shader(__file__, "relu")


def build(call: Call, x: Tensor) -> None:
    call.dispatch(
        SHADER, threads=x.numel, reads={"x": call.dense(x)}, writes={"y": call.output()}, params={"count": x.numel}
    )


def drop_repeats(graph: Graph, context: PassContext) -> int:
    """Replaces relu(relu(x)) with relu(x)."""
    if context.options["keep_repeated_relu"]:
        return 0
    repeats = [node for node in graph.find(OP) if node["self"].made_by(OP)]
    for node in repeats:
        graph.replace(node.output, node["self"])
    return len(repeats)
