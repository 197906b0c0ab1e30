"""Rewrites a matrix product of depth 1 as an elementwise multiplication, which can fuse and is never done in float16.

Rotary angles are often made this way, from positions that float16 cannot hold.
"""

from vkcore.plugin import FLOATS, Graph, PassContext


def outer_products(graph: Graph, context: PassContext) -> int:
    products = [
        node
        for node in graph.find("aten.mm.default", "aten.bmm.default")
        if node["self"].shape[-1] == 1 and node.output.dtype in FLOATS
    ]
    for node in products:
        graph.edit(node, op="aten.mul.Tensor", args={"other": node["mat2"]})
    return len(products)
