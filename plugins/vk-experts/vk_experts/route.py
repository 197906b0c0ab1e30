"""The op that gives each token its experts and their weights, from the router's logits."""

from typing import Any, NamedTuple

from vk_experts.ops import MOST_EXPERTS
from vkcore.plugin import FLOATS, Call, Node, Shader, Tensor

ROUTE = "vk.route"
SHADER = Shader(__file__, "route")
_SCORINGS, _FINISHES = ("none", "softmax", "sigmoid"), ("none", "softmax", "normalize")
_LEAST_WORKGROUP, _MOST_WORKGROUP = 64, 256


class Routing(NamedTuple):
    """The op's arguments. It scores the logits, adds the bias, masks the weaker groups, and keeps the best `slots`."""

    logits: Any
    slots: int
    scoring: str = "none"
    bias: Any = None
    groups: int = 1
    kept_groups: int = 1
    group_terms: int = 1  # A group's score is the sum of its best one or two.
    fill: float = 0.0  # what replaces the scores in the other groups
    weighs_by_score: bool = False  # The weights are the scores as they were before the bias and the mask.
    finish: str = "none"  # "normalize" divides the weights by their sum plus `eps`.
    eps: float = 0.0
    scale: float = 1.0


def route_shapes(*args: Any) -> list[tuple[int, ...]]:
    routing = Routing(*args)
    if routing.logits.rank != 2 or not 0 < routing.logits.shape[1] <= MOST_EXPERTS:
        raise ValueError(f"it takes a matrix with the logits of 1 to {MOST_EXPERTS} experts")
    tokens, experts = routing.logits.shape
    limits = [(routing.slots, experts), (routing.groups, experts), (routing.kept_groups, routing.groups)]
    if not all(type(count) is int and 0 < count <= most for count, most in limits) or experts % routing.groups:
        raise ValueError(f"its slots or groups do not fit {experts} experts")
    if routing.group_terms not in (1, 2) or routing.scoring not in _SCORINGS or routing.finish not in _FINISHES:
        raise ValueError("it has an unknown way to score")
    if routing.bias and routing.bias.shape != (experts,):
        raise ValueError("its bias is not one number for each expert")
    return [(tokens, routing.slots)] * 2


def accepts_route(node: Node) -> str | None:
    dtypes = [value.dtype for value in (node["logits"], *node.outputs)]
    is_right = dtypes == ["float32", "float32", "int64"] and (not node["bias"] or node["bias"].dtype in FLOATS)
    return None if is_right else "it takes float32 logits"


def build_route(call: Call, *args: Any) -> list[Tensor]:
    routing, results = Routing(*args), [call.output(0), call.output(1)]
    logits = routing.logits if routing.logits.strides[1] == 1 else call.dense(routing.logits)
    tokens, experts = logits.shape
    constants = {name.upper(): getattr(routing, name) for name in ("slots", "groups", "kept_groups", "group_terms")}
    constants |= {"SCORING": _SCORINGS.index(routing.scoring), "FINISH": _FINISHES.index(routing.finish)}
    call.dispatch(
        SHADER,
        groups=tokens,
        workgroup=min(max(1 << (experts - 1).bit_length(), _LEAST_WORKGROUP), _MOST_WORKGROUP),
        reads={"logits": logits, "bias": routing.bias and call.dense(routing.bias)},
        writes=dict(zip(("weights", "chosen"), results, strict=True)),
        params={"pitch": logits.strides[0]}
        | {name: float(getattr(routing, name)) for name in ("fill", "eps", "scale")},
        constants=constants | {"EXPERTS": experts, "WEIGHS_BY_SCORE": bool(routing.weighs_by_score)},
    )
    return results
