"""Spells a product of depth 1 as a multiplication, which fuses and keeps float32 operands whole.

Rotary angles are often made this way, from positions that float16 cannot hold.
"""

from vkcore.plugin import FLOATS, Graph, PassContext


def outer_products(graph: Graph, context: PassContext) -> int:
    products = [
        node
        for node in graph.find("aten.mm.default", "aten.bmm.default")
        if node.args[0].shape[-1] == 1 and node.output.dtype in FLOATS
    ]
    for node in products:
        graph.edit(node, op="aten.mul.Tensor")
    return len(products)
