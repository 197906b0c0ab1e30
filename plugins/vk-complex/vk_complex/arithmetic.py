"""Elementwise complex functions, in terms of real and imaginary parts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vk_complex.reals import Real, hypot, is_absent

_HIGHEST_PRODUCT = 64  # Whole powers up to this are products, which keeps whole results exact.


class Complex(NamedTuple):
    """Each part is a Real or a number."""

    real: Any
    imag: Any = 0


def multiply(a: Complex, b: Complex) -> Complex:
    # The terms are in the order in which models write a rotary embedding, so that patterns for those match.
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def divide(a: Complex, b: Complex) -> Complex:
    if is_absent(b.imag):
        return Complex(a.real / b.real, a.imag / b.real)
    size = hypot(*b)  # Dividing by it twice avoids its square, which could overflow.
    if not isinstance(size, Real):
        return Complex(*(part / size for part in (multiply(a, Complex(b.real / size, -b.imag / size)) if size else a)))
    is_zero = size.test("eq.Scalar", 0)
    direction = Complex(is_zero.choose(1.0, b.real / size), is_zero.choose(0.0, -b.imag / size))
    return Complex(*(part / size for part in multiply(a, direction)))


def add(a: Complex, b: Complex, alpha: Complex) -> Complex:
    b = b if alpha == (1, 0) else multiply(b, alpha)
    return Complex(a.real + b.real, a.imag + b.imag)


def _subtract(a: Complex, b: Complex, alpha: Complex) -> Complex:
    b = b if alpha == (1, 0) else multiply(b, alpha)
    return Complex(a.real - b.real, a.imag - b.imag)


def polar(size: Any, angle: Real) -> Complex:
    return Complex(size * angle.map("cos"), size * angle.map("sin"))


def _angle(z: Complex) -> Real:
    return z.imag.map("atan2", z.real)


def _exp(z: Complex) -> Complex:
    turned = polar(z.real.map("exp"), z.imag)
    return Complex(turned.real, z.imag.test("eq.Scalar", 0).choose(z.imag, turned.imag))  # since inf * 0 is NaN


def _log(z: Complex) -> Complex:
    return Complex(hypot(*z).map("log"), _angle(z))


def _sqrt(z: Complex) -> Complex:
    """The part of greater size comes from a sum that cannot cancel, and the other from 2 * real * imag."""
    greater = (hypot(*z) * 0.5 + z.real.map("abs") * 0.5).map("sqrt")
    lesser = greater.test("eq.Scalar", 0).choose(0.0, z.imag.map("abs") / greater * 0.5)
    is_left = z.real.test("lt.Scalar", 0)
    return Complex(is_left.choose(lesser, greater), is_left.choose(greater, lesser).map("copysign.Tensor", z.imag))


def _reciprocal(z: Complex) -> Complex:
    return divide(Complex(1.0), z)


def _power(z: Complex, exponent: Complex) -> Complex:
    if exponent.imag:
        return _exp(multiply(_log(z), exponent))
    if exponent.real < 0:
        return _reciprocal(_power(z, Complex(-exponent.real)))
    if exponent.real == 0.5:
        return _sqrt(z)
    if exponent.real not in range(_HIGHEST_PRODUCT + 1):
        return polar(hypot(*z).map("pow.Tensor_Scalar", exponent.real), _angle(z) * exponent.real)
    if exponent.real < 2:
        return z if exponent.real else Complex(1.0)
    root = _power(z, Complex(exponent.real // 2))
    return multiply(multiply(root, root), z) if exponent.real % 2 else multiply(root, root)


def _compare(relation: str, joined_by: str) -> Callable[[Complex, Complex], Real]:
    def part(a: Any, b: Any) -> Any:
        a, b = (a, b) if isinstance(a, Real) else (b, a)
        if not isinstance(a, Real):
            raise NotImplementedError
        return a.test(f"{relation}.Tensor", a.tensor(b))

    return lambda a, b: part(a.real, b.real).test(joined_by, part(a.imag, b.imag))


def _either(test: str) -> Callable[[Complex], Real]:
    return lambda z: z.real.test(test).test("logical_or", z.imag.test(test))


def _logarithm(base: int) -> Callable[[Complex], Complex]:
    return lambda z: divide(_log(z), Complex(math.log(base)))


# Each takes the op's arguments in order, all of them as Complex.
_FUNCTIONS: dict[str, Callable[..., Complex | Real]] = {
    "add.Tensor add.Scalar": add,
    "sub.Tensor sub.Scalar": _subtract,
    "mul.Tensor mul.Scalar": multiply,
    "div.Tensor div.Scalar": divide,
    "neg.default _neg_view.default": lambda z: Complex(-z.real, -z.imag),
    "_conj.default _conj_physical.default conj_physical.default": lambda z: Complex(z.real, -z.imag),
    "complex.default": lambda real, imag: Complex(real.real, imag.real),
    "reciprocal.default": _reciprocal,
    "abs.default": lambda z: hypot(*z),
    "angle.default": _angle,
    "exp.default": _exp,
    "log.default": _log,
    "log2.default": _logarithm(2),
    "log10.default": _logarithm(10),
    "sqrt.default": _sqrt,
    "rsqrt.default": lambda z: _reciprocal(_sqrt(z)),
    "pow.Tensor_Scalar": _power,
    "sin.default": lambda z: Complex(z.real.map("sin") * z.imag.map("cosh"), z.real.map("cos") * z.imag.map("sinh")),
    "cos.default": lambda z: Complex(z.real.map("cos") * z.imag.map("cosh"), -z.real.map("sin") * z.imag.map("sinh")),
    "eq.Tensor eq.Scalar": _compare("eq", "logical_and"),
    "ne.Tensor ne.Scalar": _compare("ne", "logical_or"),
    "isnan.default": _either("isnan"),
    "isinf.default": _either("isinf"),
}
FUNCTIONS = {f"aten.{name}": function for names, function in _FUNCTIONS.items() for name in names.split()}
