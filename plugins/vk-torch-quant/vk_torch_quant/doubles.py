"""Removes trips through float64, in which PT2E hands the scales that it chose from one op to the next."""

from vk_torch_quant.constants import CAST
from vkcore.plugin import FLOATS, Graph, PassContext, Trait, Value


def narrow_doubles(graph: Graph, context: PassContext) -> int:
    # A reciprocal that is rounded to float64 and then to float32 equals one that is rounded to float32 at once.
    exact = (*context.ops_with(Trait.RESHAPE), "aten.reciprocal.default")
    count = 0
    for cast in graph.find(CAST):
        if (cast.source.dtype, cast.output.dtype) != ("float64", "float32"):
            continue
        value: Value = cast.source
        steps = []
        while step := value.made_by(*exact):
            steps.append(step)
            value = step.source
        if (widening := value.made_by(CAST)) and widening.source.dtype in FLOATS:
            for step in (widening.copy(args={"dtype": "float32"}), *reversed(steps)):
                source = step.source if step.op == CAST else value
                value = graph.insert(step.copy(source=source, outputs=(step.output.like(dtype="float32"),))).output
            graph.replace(cast.output, value)
            count += 1
    return count
