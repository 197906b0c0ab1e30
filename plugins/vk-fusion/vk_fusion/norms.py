"""Turns an RMS norm into one op, vk.rms_norm, and then moves it into the projection that reads it."""

from collections.abc import Callable, Iterator
from typing import Any

from vkcore.plugin import Bound, Call, Graph, Match, Node, Norm, PassContext, Pattern, Tensor, Value

RMS_NORM = "vk.rms_norm"
_EPS = 0.00123  # In a pattern's example this matches any number.
_MOST_COPIES = 3  # Q, K and V, if their formats differ. For a prompt, each copy of a norm is a dispatch.


def _by_power(x: Any, eps: float) -> Any:
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()


def _by_product(x: Any, eps: float) -> Any:
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


def _by_division(x: Any, eps: float) -> Any:
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt()


def _built_in(x: Any, eps: float) -> Any:
    import torch

    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps)


def _weighted(norm: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, weight, eps: norm(x, eps) * weight


_FORMS = {"power": _by_power, "product": _by_product, "division": _by_division, "built-in": _built_in}
_WEIGHTED = {name: _weighted(form) for name, form in _FORMS.items()}


def patterns() -> Iterator[Pattern]:
    for name, form in _FORMS.items():
        yield Pattern("rms-norm", _WEIGHTED[name], [(2, 3, 8), (8,), _EPS], RMS_NORM, check=_check_weight)
        yield Pattern(
            "rms-norm",
            form,
            [(2, 3, 8), _EPS],
            _unweighted,
            check=lambda match: None if match["x"].rank else "x has no axis",
        )


def _check_weight(match: Match) -> str | None:
    x = match["x"]
    return (
        None if x.rank and match["weight"].shape == x.shape[-1:] else "the weight is not a vector along the last axis"
    )


def _unweighted(match: Match) -> Value:
    return match.emit(RMS_NORM, {"x": match["x"], "weight": None, "eps": match["eps"]})


def norm_bound(node: Node, *_: Any) -> Bound:
    return Bound.of_norm(node["x"], node["weight"])


def build_norm(call: Call, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return call.normalized(x, Norm(weight, eps), call.dtypes[0], call.epilogue)


def fold_into_projections(graph: Graph, context: PassContext) -> int:
    """Each projection that reads a norm applies it itself, unless something else needs the norm's result too."""
    count = 0
    for norm in graph.find(RMS_NORM):
        users, fused = list(norm.output.users), {"source": norm["x"], "norm": Norm(norm["weight"], norm["eps"])}
        is_input = all(user.source is norm.output and user.inputs.count(norm.output) == 1 for user in users)
        if norm.epilogue or graph.leaves(norm.output) or not is_input or len(users) > _MOST_COPIES:
            continue
        if all(not user.norm and context.impl(user.copy(**fused)) for user in users):
            for user in users:
                graph.edit(user, **fused)
            count += 1
    return count
