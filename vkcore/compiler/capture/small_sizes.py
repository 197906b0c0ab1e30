"""Decides at which sizes of 0 and 1 a traced graph cannot be trusted.

PyTorch traces as if every dynamic size were at least 2. The graph is right at a smaller size if the model's Python gets
the same answers there, or does the same with the other answers, and if every op gives the traced shapes. Otherwise the
graph is tried beside the model, because most such code is only a shortcut for a single token or sample.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vkcore.compiler.capture import assumptions
from vkcore.compiler.capture.assumptions import Point
from vkcore.compiler.capture.exported import fake_mode_of
from vkcore.compiler.capture.small_shapes import ShapeChecker
from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.capture.trial import agrees_at


def unsafe_points(
    traced: Traced, lows: Mapping[Any, int], examples: Mapping[Any, int], checked: Sequence[Any]
) -> Iterator[tuple[Point, str | None]]:
    """Each set of sizes to refuse, with the code that is to blame, or None where the model itself would fail.

    `lows` and `examples` are by symbol. `checked` holds the conditions that every call checks already.
    """
    shape_env = fake_mode_of(traced.original).shape_env
    asked = assumptions.updated(traced.asked, shape_env)
    harmless = [
        {assumptions.updated_question(question, shape_env): answer for question, answer in answers.items()}
        for answers in traced.harmless
    ]
    shapes = ShapeChecker(traced.original, examples)
    of_ops = assumptions.small_points(shapes.groups, lows, (0, 1))
    of_model = assumptions.small_points(map(assumptions.symbols_in, asked), lows, (0, 1, 2))
    refused: list[Point] = []
    tried: list[tuple[Point, Any]] = []
    for point in sorted([*of_ops, *(point for point in of_model if point not in of_ops)], key=len):
        sizes = {**examples, **point}
        if any(other.items() <= point.items() for other in refused) or not all(_holds(item, sizes) for item in checked):
            continue
        answers = assumptions.corrections(asked, sizes)
        surprise = shapes.surprise_at(point) if point in of_ops else None
        is_settled = not answers or answers in harmless
        is_settled |= any(other.items() <= point.items() and answers == same for other, same in tried)
        if is_settled and not surprise:
            continue
        where = surprise.where if surprise and is_settled else asked[next(iter(answers))].where
        fails = surprise is not None and surprise.raises
        if not fails and traced.module is not None and agrees_at(traced.module, traced.program, traced.examples, sizes):
            tried.append((point, answers))
            continue
        # The value 2 stands for all larger ones, so a failure there refuses the small sizes whatever the others are.
        refused.append({symbol: value for symbol, value in point.items() if value < 2})
        yield refused[-1], None if fails and is_settled else where


def _holds(condition: Any, sizes: Mapping[Any, int]) -> bool:
    try:
        return not condition.free_symbols <= sizes.keys() or assumptions.value_at(condition, sizes)
    except (ArithmeticError, AssertionError, TypeError):
        return True  # examining a point in vain does no harm
