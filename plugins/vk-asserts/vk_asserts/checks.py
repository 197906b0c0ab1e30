"""The ops that replace asserts: two checks on the host, and one on the GPU for conditions computed there."""

import math
import operator
from typing import Any

from vkcore.plugin import Call, Shader, Tensor, VkcoreError

CHECK, COMPARE, REQUIRE = "vk.check", "vk.check_comparison", "vk.require"
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS = tuple(f"sym.{relation}" for relation in RELATIONS)
SCALAR = "aten._assert_scalar.default"
_SHADER = Shader(__file__, "require")


def _failure(text: str) -> str:
    return f"An assert in the model failed: {text}. Pass inputs that satisfy it"


def check(condition: Any, text: str) -> None:
    if not condition:
        raise VkcoreError(f"{_failure(text)}.")


def check_comparison(relation: str, left: float, right: float, text: str) -> None:
    sign = RELATIONS[relation]
    if not getattr(operator, relation)(left, right):
        check(False, f"{text} ({left} {sign} {right} is false)")


def build_require(call: Call, condition: Tensor, text: str) -> None:
    fault = _failure(text.replace("{}", "{ }"))  # In a fault's text, {} would be replaced by a number.
    call.dispatch(_SHADER, groups=1, workgroup=call.features.subgroup_size, reads={"condition": condition}, fault=fault)


def resize_require(condition: Tensor, text: str) -> list[tuple[int, ...]]:
    if math.prod(condition.shape) != 1:
        raise ValueError(f"an assert needs one element, not {list(condition.shape)}")
    return []
