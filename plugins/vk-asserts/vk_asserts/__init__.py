"""Assert ops that cost no dispatch."""

from collections.abc import Iterator

from vkcore.plugin import Graph, Pass, PassContext, hookimpl

VKCORE_API = 1


def drop_metadata_asserts(graph: Graph, context: PassContext) -> int:
    """Tracing proved these, and as second readers of a tensor they would block its fusion."""
    nodes = graph.find("aten._assert_tensor_metadata.default")
    for node in nodes:
        graph.remove(node)
    return len(nodes)


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("drop_metadata_asserts", drop_metadata_asserts, phase="simplify")
