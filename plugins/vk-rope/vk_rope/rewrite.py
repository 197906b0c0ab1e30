"""Replaces matched forms with vk.rope."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vk_rope import forms
from vk_rope.kernel import ROPE
from vkcore.plugin import Graph, Match, PassContext, Pattern, Value

_X, _EACH, _SHARED = (2, 3, 5, 8), (1, 1, 5, 8), (1, 1, 5, 4)
# Ops that only pick elements of their first argument, so they can act on real and imaginary parts apart.
_PICKS = (
    "aten.slice.Tensor",
    "aten.select.int",
    "aten.view.default",
    "aten.unsqueeze.default",
    "aten.permute.default",
    "aten.index.Tensor",
    "aten.index_select.default",
)


def patterns() -> Iterator[Pattern]:
    for function, tables, interleaved in (
        (forms.rotate_half, _EACH, False),
        (forms.turned_halves, _SHARED, False),
        (forms.rotate_every_two, _EACH, True),
        (forms.unbound_pairs, _SHARED, True),
        (forms.indexed_pairs, _SHARED, True),
        (forms.strided_pairs, _SHARED, True),
    ):
        check = partial(_check, tables=("cos", "sin"), share=_X[-1] // tables[-1])
        replace = partial(_replace, interleaved=interleaved)
        yield Pattern(function.__name__.replace("_", "-"), function, [_X, tables, tables], replace, check=check)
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


def _replace(match: Match, interleaved: bool) -> Value:
    return match.emit(ROPE, [match["x"], match["cos"], match["sin"], interleaved, match["x"].shape[-1]])


def _check_complex(match: Match) -> str | None:
    turns = match["turns"]
    while node := turns.made_by(*_PICKS):
        turns = node.args[0]
    return _check(match, ("turns",), 2) if turns.is_constant else "its complex table does not come from a constant"


def _replace_complex(match: Match) -> Value:
    def part(turns: Value, name: str) -> Value:
        if node := turns.made_by(*_PICKS):
            return match.graph.add(node.op, [part(node.args[0], name), *node.args[1:]], turns.like(dtype="float32"))
        return Value.constant(np.array(getattr(turns.data, name)), f"{turns.name}.{name}")

    x, turns = match["x"], match["turns"]
    return match.emit(ROPE, [x, part(turns, "real"), part(turns, "imag"), True, x.shape[-1]])


def widen_partial_rotations(graph: Graph, context: PassContext) -> int:
    """cat([rope(x[..., :n]), x[..., n:]]) becomes one rope of x."""
    for node in graph.find("aten.cat.default"):
        parts, axis = node.args
        rope = parts[0].made_by(ROPE) if len(parts) == 2 and axis in (-1, node.output.rank - 1) else None
        if rope and graph.sole_user(parts[0]) is node:
            x, rotated = _sliced_from(rope.args[0], 0), rope.args[0].shape[-1]
            if x and x is _sliced_from(parts[1], rotated) and x.shape == node.output.shape:
                graph.edit(node, op=ROPE, args=(x, *rope.args[1:]))
    return 0  # each rotation was counted when its pattern matched


def _sliced_from(value: Value, start: int) -> Value | None:
    """x, if `value` is x[..., start:end]."""
    node = value.made_by("aten.slice.Tensor")
    if node and node.args[1] in (-1, value.rank - 1) and (node.args[2] or 0) == start and node.args[4] == 1:
        return node.args[0]
    return None
