"""Patterns for attention that a model writes as two matrix products and a softmax."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from vk_attention.ops import ATTENTION, SPANS, Scoring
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


def patterns() -> Iterator[Pattern]:
    forms = [(_plain, []), (_multiplied, [_SCALE]), (_divided, [_SCALE]), (_capped, [_SCALE, _CAP, _CAP_AGAIN])]
    for (function, numbers), mask in product(forms, ([], [_MASK])):
        yield Pattern("spelled-out", function, [_HEADS] * 3 + numbers + mask, _replace, check=_check)  # type: ignore[arg-type]
    example = [_HEADS, _HEADS, _HEADS, _SCALE, _MASK]
    yield Pattern("spelled-out", _divided_after_mask, example, _replace_dividing_mask, check=_check)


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
    return match.emit(ATTENTION, operands | {"attn_mask": mask, "spans": spans, "scoring": scoring})
