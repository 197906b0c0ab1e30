"""Patterns for attention that a model writes as two matrix products and a softmax."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from vk_attention.ops import ATTENTION, SPANS, WITH_SINKS, Scoring
from vkcore.plugin import FLOATS, Match, Pattern, Value

_HEADS, _MASK = (2, 3, 5, 8), (2, 1, 5, 5)
# In a pattern's example these match any number: the scale, and the soft cap where it divides and multiplies.
_SCALE, _CAP, _CAP_AGAIN = 0.137, 41.3, 43.7


def _attend(q: Any, k: Any, v: Any, mask: Any, adjust: Callable[[Any], Any]) -> Any:
    scores = adjust(q @ k.transpose(-2, -1))
    return (scores if mask is None else scores + mask).softmax(-1) @ v


def _plain(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return _attend(q, k, v, mask, lambda scores: scores)


def _multiplied(q: Any, k: Any, v: Any, factor: float, mask: Any = None) -> Any:
    return _attend(q, k, v, mask, lambda scores: scores * factor)


def _divided(q: Any, k: Any, v: Any, divisor: float, mask: Any = None) -> Any:
    return _attend(q, k, v, mask, lambda scores: scores / divisor)


def _capped(q: Any, k: Any, v: Any, factor: float, cap: float, cap_again: float, mask: Any = None) -> Any:
    return _attend(q, k, v, mask, lambda scores: (scores * factor / cap).tanh() * cap_again)


def _divided_after_mask(q: Any, k: Any, v: Any, divisor: float, mask: Any) -> Any:
    return _attend(q, k, v, None, lambda scores: (scores + mask) / divisor)


def _with_sinks(is_shifted: bool) -> Callable[..., Any]:
    """A column of sinks, which is dropped after the softmax. Shifting by the largest score changes nothing."""

    def attend(q: Any, k: Any, v: Any, factor: float, column: Any, mask: Any = None) -> Any:
        import torch

        scores = q @ k.transpose(-2, -1) * factor
        scores = torch.cat([scores if mask is None else scores + mask, column], -1)
        scores = scores - scores.max(-1, keepdim=True).values if is_shifted else scores
        return scores.softmax(-1)[..., :-1] @ v

    return attend


def patterns() -> Iterator[Pattern]:
    forms = [(_plain, []), (_multiplied, [_SCALE]), (_divided, [_SCALE]), (_capped, [_SCALE, _CAP, _CAP_AGAIN])]
    for (function, numbers), mask in product(forms, ([], [_MASK])):
        yield Pattern("spelled-out", function, [_HEADS] * 3 + numbers + mask, _replace, check=_check)  # type: ignore[arg-type]
    example = [_HEADS, _HEADS, _HEADS, _SCALE, _MASK]
    yield Pattern("spelled-out", _divided_after_mask, example, _replace_dividing_mask, check=_check)
    for is_shifted, mask in product((False, True), ([], [_MASK])):
        example = [_HEADS, _HEADS, _HEADS, _SCALE, (*_HEADS[:3], 1), *mask]
        yield Pattern("spelled-out", _with_sinks(is_shifted), example, _replace, check=_check_sinks)


def _sinks(match: Match) -> Value | None:
    """The tensor that the column of sinks repeats for every query and batch, if it has one element for each head."""
    column, heads = match["column"], match["q"].shape[1]
    while step := column.made_by("aten.expand.default"):
        column = step.source
    if column.is_constant and column.rank == 4 and column.data.size and (column.data == column.data[:1, :, :1]).all():
        column = Value.constant(column.data[:1, :, :1].copy(), column.name, column.dtype)  # The repeating was folded.
    return column if (1, 1, 1, 1, *column.shape)[-4:] == (1, heads, 1, 1) and isinstance(heads, int) else None


def _check_sinks(match: Match) -> str | None:
    return _check(match) or (None if _sinks(match) else "there must be one sink for each head")


def _check(match: Match) -> str | None:
    q, k, v, mask = (match.arguments.get(name) for name in ("q", "k", "v", "mask"))
    assert q and k and v
    if not (q.rank == k.rank == v.rank == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2] == match.output.shape[:2]):
        return "q, k and v must be [batch, heads, sequence, head size] alike"
    if mask and (mask.dtype not in FLOATS or mask.shape[-1:] != k.shape[2:3] or match.output.shape[2] != q.shape[2]):
        return "the mask must be a float for each key"
    if match.arguments.get("cap") != match.arguments.get("cap_again") or 0 in (
        match.arguments.get(name) for name in ("cap", "divisor")
    ):
        return "the soft cap must divide and multiply by one number"
    return None


def _replace_dividing_mask(match: Match) -> Value:
    mask = match["mask"]
    return _replace(match, match.graph.add("aten.div.Tensor", {"self": mask, "other": match["divisor"]}, mask.like()))


def _replace(match: Match, mask: Value | None = None) -> Value:
    given = match.arguments
    mask = mask or given.get("mask")
    spans = mask and match.graph.add(SPANS, {"mask": mask}, Value("int32", (*mask.shape[:-1], 4)))
    scoring = Scoring(given.get("factor", 1.0) / given.get("divisor", 1.0), given.get("cap", 0.0), zero_if_hidden=False)
    operands = {"query": given["q"], "key": given["k"], "value": given["v"]}
    args = operands | {"attn_mask": mask, "spans": spans, "scoring": scoring}
    if "column" in given:
        return match.emit(WITH_SINKS, args | {"sinks": _sinks(match)})
    return match.emit(ATTENTION, args)
