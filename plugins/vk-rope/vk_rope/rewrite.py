"""Replaces each way of writing a rotary embedding with the op vk.rope."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vk_rope import forms
from vk_rope.kernel import ROPE
from vkcore.plugin import Graph, Match, Node, PassContext, Pattern, Trait, Value

# The example's shapes: the tensor to rotate, a table with an entry for each element, and one for each pair.
_X, _EACH, _SHARED = (2, 3, 5, 8), (1, 1, 5, 8), (1, 1, 5, 4)
# Like reshapes, these ops only pick elements of their first argument, so they can act on real and imaginary parts.
_PICKS = (
    "aten.slice.Tensor",
    "aten.select.int",
    "aten.permute.default",
    "aten.index.Tensor",
    "aten.index_select.default",
)


def patterns() -> Iterator[Pattern]:
    for function, tables, interleaved in (
        (forms.rotate_half, _EACH, False),
        (forms.turned_halves, _SHARED, False),
        (forms.rotate_every_two, _EACH, True),
        (forms.rotate_unbound, _EACH, True),
        (forms.unbound_pairs, _SHARED, True),
        (forms.indexed_pairs, _SHARED, True),
        (forms.strided_pairs, _SHARED, True),
    ):
        check = partial(_check, tables=("cos", "sin"), share=_X[-1] // tables[-1])
        replace = partial(_replace, interleaved=interleaved)
        yield Pattern(function.__name__.replace("_", "-"), function, [_X, tables, tables], replace, check=check)
    # It is a part of the forms above, so it waits for them.
    example = [(*_X[:-1], _X[-1] // 2, 2), _SHARED, _SHARED]
    yield Pattern(
        "separate-pairs", forms.separate_pairs, example, _replace_separate, check=_check_separate, priority=-1
    )
    yield Pattern(
        "complex-pairs", forms.complex_pairs, [_X, (_SHARED, "complex64")], _replace_complex, check=_check_complex
    )


def _check(match: Match, tables: tuple[str, ...], share: int) -> str | None:
    x = match["x"]
    width = x.shape[-1]
    if not isinstance(width, int) or width % 2 or width == 0:
        return "the head size must be fixed and even"
    if x.shape != match.output.shape or any(match[name].shape[-1:] != (width // share,) for name in tables):
        return "the tables must be as wide as what they rotate, and broadcast to x"
    return None


def _emit(match: Match, cos: Value, sin: Value, interleaved: bool) -> Value:
    x = match["x"]
    return match.emit(ROPE, {"x": x, "cos": cos, "sin": sin, "interleaved": interleaved, "rotated": x.shape[-1]})


def _replace(match: Match, interleaved: bool) -> Value:
    return _emit(match, match["cos"], match["sin"], interleaved)


def _check_separate(match: Match) -> str | None:
    return None if match["x"].shape == match.output.shape else "x must hold pairs, and the tables broadcast to them"


def _replace_separate(match: Match) -> Value:
    """Each pair is taken as a head of two elements, with a table of one angle."""
    cos, sin = (
        match.graph.add("aten.unsqueeze.default", (table, table.rank), table.like(shape=(*table.shape, 1)))
        for table in (match["cos"], match["sin"])
    )
    return _emit(match, cos, sin, interleaved=True)


def _picked_by(match: Match, value: Value) -> Node | None:
    """The node that makes `value`, if it only picks or rearranges the elements of another tensor."""
    return value.made_by(*_PICKS, *match.ops_with(Trait.RESHAPE))


def _check_complex(match: Match) -> str | None:
    turns = match["turns"]
    while node := _picked_by(match, turns):
        turns = node.source
    return _check(match, ("turns",), 2) if turns.is_constant else "its complex table does not come from a constant"


def _replace_complex(match: Match) -> Value:
    """The GPU has no complex numbers, so the constant table is split into two, and each is picked from as it was."""

    def part(turns: Value, name: str) -> Value:
        if node := _picked_by(match, turns):
            args = node.copy(source=part(node.source, name)).args
            return match.graph.add(node.op, args, turns.like(dtype="float32"))
        return Value.constant(np.array(getattr(turns.data, name)), f"{turns.name}.{name}")

    return _emit(match, part(match["turns"], "real"), part(match["turns"], "imag"), interleaved=True)


def widen_partial_rotations(graph: Graph, context: PassContext) -> int:
    """Turns cat([rope(x[..., :n]), x[..., n:]]) into one rope of x that rotates only its first n elements."""
    for node in graph.find("aten.cat.default"):
        parts, axis = node["tensors"], node["dim"]
        rope = parts[0].made_by(ROPE) if len(parts) == 2 and axis in (-1, node.output.rank - 1) else None
        if rope and graph.sole_user(parts[0]) is node:
            x, rotated = _sliced_from(rope["x"], 0), rope["x"].shape[-1]
            if x and x is _sliced_from(parts[1], rotated) and x.shape == node.output.shape:
                graph.edit(node, op=ROPE, args=rope.named | {"x": x})
    return 0  # Each rotation was already counted when its pattern matched.


def _sliced_from(value: Value, start: int) -> Value | None:
    """If `value` is x[..., start:end] for some end, then x."""
    node = value.made_by("aten.slice.Tensor")
    if node and node["dim"] in (-1, value.rank - 1) and (node["start"] or 0) == start and node["step"] == 1:
        return node.source
    return None
