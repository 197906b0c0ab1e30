"""What each `sym.NAME` op on Python numbers means when no plugin takes it. Compiling and loading both consult this."""

import math
import operator
from collections.abc import Callable
from typing import Any

from vkcore.program.graph import Node, Value

GUARD = "sym.guard"  # refuses a call unless its first argument is true; the second is the condition in words
_OPERATORS = "add sub mul truediv floordiv mod neg pos abs eq ne lt le gt ge and_ or_ xor not_ rshift"
_MATH = "floor ceil trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name.rstrip("_"): getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in _MATH.split()},
    **{function.__name__: function for function in (min, max, int, float)},
    # The next three limit their operands, so that a file cannot ask for an integer of gigabytes.
    "pow": lambda base, power: base**power if abs(power) <= 64 else float(base) ** power,
    "lshift": lambda number, bits: number << min(bits, 64),
    "round": lambda number, digits=None: round(number, digits and max(digits, -400)),
    "is_integer": lambda number: float(number).is_integer(),
    "ite": lambda condition, then, otherwise: then if condition else otherwise,
}


def objection(node: Node) -> str | None:
    """Why Python cannot run this `sym.` node, or None if it can."""
    if node.op == GUARD:
        return None
    if node.op.removeprefix("sym.") not in _FUNCTIONS:
        return "it is no known operation on numbers"
    if not all(arg.is_scalar if isinstance(arg, Value) else isinstance(arg, int | float) for arg in node.args):
        return "it is given something other than numbers"
    return None


def function_for(node: Node) -> Callable[..., Any]:
    return _FUNCTIONS[node.op.removeprefix("sym.")]
