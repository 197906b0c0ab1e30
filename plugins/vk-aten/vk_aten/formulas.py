"""The elementwise ops that the core's float32 formulas can express, and that fusion can therefore merge.

An operand is an Expr or a Python number.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from vkcore.plugin import Expr

of = Expr.of


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _truth(x: Any) -> Expr:
    return of("select", x, 1, 0)


def _falsity(x: Any) -> Expr:
    return of("select", x, 0, 1)


def _clamp(x: Expr, low: Any = None, high: Any = None) -> Expr:
    x = x if low is None else of("max", x, low)
    return x if high is None else of("min", x, high)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "none":
        return of("gelu", x)
    slope = 2 * math.sqrt(2 / math.pi)  # The factor 2 is there because (1 + tanh(u)) / 2 equals sigmoid(2u).
    return x * of("sigmoid", x * (x * x * (0.044715 * slope) + slope))


def _elu(x: Expr, alpha: Any, scale: Any, input_scale: Any) -> Expr:
    return of("select", of("lt", 0, x), _scaled(x, scale), _scaled(of("expm1", _scaled(x, input_scale)), alpha * scale))


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: partial(of, "sqrt"),
    -0.5: partial(of, "rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
}


def _pow(x: Any, exponent: Any) -> Expr:
    return _POWERS[exponent](x) if exponent in _POWERS else of("pow", x, exponent)


def _remainder(a: Any, b: Any) -> Expr:
    rest = of("fmod", a, b)
    opposed = of("select", of("lt", b, 0), of("lt", 0, rest), of("lt", rest, 0))
    return of("select", opposed, rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Expr:
    """Computed from the exact remainder, as in PyTorch. Rounding a / b first would give 1 // 0.1 == 10."""
    rest = of("fmod", a, b)
    opposed = of("select", of("lt", b, 0), of("lt", 0, rest), of("lt", rest, 0))
    quotient = (a - rest) / b - opposed
    whole = of("floor", quotient)
    return of("select", b, whole + of("lt", 0.5, quotient - whole), of("div", a, b))


def _divide(a: Any, b: Any, rounding: str | None = None) -> Expr:
    if rounding == "floor":
        return _floor_divide(a, b)
    return of("trunc", of("div", a, b)) if rounding else of("div", a, b)


_PLAIN = "neg abs floor ceil trunc round sqrt rsqrt exp expm1 log log1p sin cos tanh sigmoid erf"

# These keep a Python number or a 0-dim operand at full precision beside half tensors.
ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{name: partial(of, name) for name in _PLAIN.split()},
    "add.Tensor add.Scalar": lambda a, b, alpha: of("add", a, _scaled(b, alpha)),
    "sub.Tensor sub.Scalar": lambda a, b, alpha: of("sub", a, _scaled(b, alpha)),
    "mul.Tensor mul.Scalar": partial(of, "mul"),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _pow,
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: of("log", x) / math.log(2),
    "log10": lambda x: of("log", x) / math.log(10),
    "exp2": partial(of, "pow", 2),
    "tan": lambda x: of("sin", x) / of("cos", x),
    "sign": lambda x: of("lt", 0, x) - of("lt", x, 0),
    "angle": lambda x: of("select", of("ne", x, x), x, of("lt", x, 0) * math.pi),
    "relu": lambda x: of("max", x, 0),
    "leaky_relu": lambda x, slope: of("select", of("lt", 0, x), x, x * slope),
    "elu": _elu,
    "gelu": _gelu,
}
# These first bring every operand to the common dtype.
CHOICES: dict[str, Callable[..., Expr]] = {
    "maximum": partial(of, "max"),
    "minimum": partial(of, "min"),
    "clamp clamp.Tensor hardtanh": _clamp,
    "fmod.Tensor fmod.Scalar": partial(of, "fmod"),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _remainder,
    "where.self": partial(of, "select"),
}
COMPARISONS: dict[str, Callable[..., Expr]] = {
    **{f"{name}.Tensor {name}.Scalar": partial(of, name) for name in ("eq", "ne", "lt", "le")},
    "gt.Tensor gt.Scalar": lambda a, b: of("lt", b, a),
    "ge.Tensor ge.Scalar": lambda a, b: of("le", b, a),
}
# These formulas are exact for operands of any dtype.
TESTS: dict[str, Callable[..., Expr]] = {
    "logical_not": _falsity,
    "logical_and": lambda a, b: of("select", a, _truth(b), 0),
    "logical_or": lambda a, b: of("select", a, 1, _truth(b)),
    "logical_xor": lambda a, b: of("select", a, _falsity(b), _truth(b)),
    "isnan": lambda x: of("ne", x, x),
    "isinf": lambda x: of("eq", of("abs", x), math.inf),
}
# These formulas are exact only when the result is bool.
BITWISE: dict[str, Callable[..., Expr]] = {
    "bitwise_not": _falsity,
    **{
        f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor": TESTS[f"logical_{name}"]
        for name in ("and", "or", "xor")
    },
}
