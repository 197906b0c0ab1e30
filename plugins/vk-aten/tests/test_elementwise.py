"""Elementwise ops against eager, element by element, from the tails to the special values."""

import functools
import math
import operator

import pytest
import torch
import torch.nn.functional as F

import vkcore
from vkcore.testing import assert_matches_eager, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

SPECIAL = torch.tensor([0, 1e-20, 0.5, 1, 2, 3, 7, 88.5, 1e30, 3e38, math.inf, math.nan]).mul(torch.tensor([[1], [-1]]))
SPECIAL = SPECIAL.flatten()
NAMES = (
    "neg abs floor ceil trunc round sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sigmoid erf erfc "
    "erfinv asin acos atan sinh cosh asinh acosh atanh reciprocal sign signbit relu isnan isinf logical_not lgamma "
    "digamma i0 special.i0e special.i1 special.i1e special.erfcx special.ndtri"
)
UNARY = {name: operator.attrgetter(name)(torch) for name in NAMES.split()} | {
    "silu": F.silu,
    "elu": F.elu,
    "softplus": F.softplus,
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "gelu": lambda x: F.gelu(x.clamp(-1e30, 1e30)),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "polygamma": lambda x: x.abs().clamp(1e-6, 1e6).polygamma(2),
    "times_zero": lambda x: x * 0,
    "minus_itself": lambda x: x - x,
    "over_itself": lambda x: x / x,
    "over_zero": lambda x: x / 0,
    "zero_over": lambda x: 0 / x,
    **{f"pow_{power}": lambda x, power=power: x**power for power in (0, 2, 3, 5, -1, -2, -3, 0.5, -0.5, 1.7)},
}
# These need an absolute tolerance: they cross zero away from the origin, or PyTorch computes them by subtracting.
ABSOLUTE = {"lgamma": 3e-6, "digamma": 3e-6, "gelu": 1e-6, "gelu_tanh": 1e-6, "silu": 1e-35}
BINARY = "add sub mul div pow fmod remainder floor_divide maximum minimum atan2 hypot copysign eq ne lt le gt ge"


def on_gpu(function, *args):
    with vkcore.load(vkcore.compile(module_of(function), args, fallback=False)) as model:
        return model(*args)


def mismatches(ours, theirs, inputs, rtol, atol=2e-38):
    """Denormal results may be flushed to zero."""
    assert ours.dtype == theirs.dtype
    bad = ~torch.isclose(ours.double(), theirs.double(), rtol, atol, equal_nan=True)
    return list(zip(*(x.expand_as(bad)[bad][:4].tolist() for x in (*inputs, ours, theirs)), strict=True))


def assert_none(found):
    assert not any(found.values()), "\n".join(f"{name}: {cases}" for name, cases in found.items() if cases)


def test_functions_of_one_float():
    sizes = torch.logspace(-30, 30, 1500)
    x = torch.cat([SPECIAL, sizes, -sizes, torch.randn(3000), torch.randn(3000) * 30, 1 - torch.logspace(-7, -1, 99)])
    results = on_gpu(lambda x: {name: function(x) for name, function in UNARY.items()}, x)
    found = {
        name: mismatches(results[name], function(x), [x], 2e-5, ABSOLUTE.get(name, 2e-38))
        for name, function in UNARY.items()
    }
    assert_none(found)


def test_functions_of_two_floats():
    values = torch.cat([SPECIAL[SPECIAL.abs().nan_to_num(0, 0) < 1e20], torch.randn(30) * 4, torch.tensor([0.1, 49])])
    a, b = values[:, None].clone(), values[None].clone()
    functions = {name: getattr(torch, name) for name in BINARY.split()}
    results = on_gpu(lambda a, b: {name: function(a, b) for name, function in functions.items()}, a, b)
    found = {name: mismatches(results[name], function(a, b), [a, b], 2e-5) for name, function in functions.items()}
    assert_none(found)


def test_whole_quotients_and_roots_are_exact():
    a, b = torch.arange(1.0, 400)[:, None], torch.arange(1.0, 300)
    quotients, roots, cut = on_gpu(lambda p, b: (p / b, (b * b).sqrt(), (p / b).long()), a * b, b)
    assert torch.equal(quotients, a.expand_as(quotients)) and torch.equal(cut, a.long().expand_as(cut))
    assert torch.equal(roots, b)


def test_quotients_and_roots_are_correctly_rounded():
    a, b = torch.randn(2, 50_000).mul(8).exp()
    quotients, roots = on_gpu(lambda a, b: (a / -b, a.sqrt()), a, b)
    # Next to a power of two the correction may miss by an ulp.
    assert (quotients != a / -b).sum() <= 2 and (roots != a.double().sqrt().float()).sum() <= 2


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integers_are_exact_to_the_ends_of_their_range(dtype):
    info = torch.iinfo(dtype)
    values = torch.tensor([0, 1, 2, 7, -2, -7, 100, info.max, info.max - 1, info.min + 1, info.min]).to(dtype)

    def function(a, b):
        divisor = torch.where(b == 0, 3, b)
        return (
            (a + b, a.sub(b, alpha=3), a * b, a // divisor, a % divisor, a.fmod(divisor), a ** (b & 7), a.abs()),
            (a.div(divisor, rounding_mode="trunc"), a & b, a ^ 5, ~a, a << b, a >> b, a.clamp(2, 9), a.sign()),
            (a < b, a >= b, a == info.max - 1, a.maximum(b), a.bool(), a.to(torch.int16), (a | 1).gcd(b | 1)),
        )

    assert_matches_elementwise(function, (values[:, None].clone(), values), tolerance=0)


def test_operands_are_promoted_as_in_pytorch():
    def function(half, brain, single, byte, signed, long, flag):
        return (
            (half + brain, half * single[0], half == 0.1, half < single[0], half + long, brain.clamp(max=0.1)),
            (byte + signed, byte > signed, signed + long[1], signed == long[0], long / 3, long > 2.5, flag + 1),
            (flag + flag, flag * single, flag & (byte > 2), flag ^ flag[0], torch.where(flag, byte, half), half % 0.3),
        )

    floats, integers = torch.tensor([0.1, -3.3, 2049]), torch.tensor([259, -2, 3])
    args = [floats.to(dtype) for dtype in (torch.half, torch.bfloat16)] + [floats + 0]
    args += [integers.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int64)] + [integers > 0]
    assert_matches_elementwise(function, args, tolerance=1e-6)


def test_numbers_beyond_the_range_of_a_tensor():
    def function(byte, word):
        return (
            byte == 300,
            byte < 300,
            byte > -1,
            byte + 300,
            byte // 300,
            word >= 2**32,
            word * 2**32,
            word == 2**32 + 1,
        )

    assert_matches_elementwise(function, (torch.tensor([44, 200, 0]).byte(), torch.tensor([1, -5, 0]).int()))


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(vkcore.VkcoreError, match="division by zero"):
        on_gpu(lambda a, b: a // b, torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_what_the_gpu_cannot_do_exactly_falls_back_with_its_reason():
    args = (torch.randn(3, dtype=torch.float64), torch.randn(3, dtype=torch.complex128), torch.randn(3))
    report = assert_matches_elementwise(
        lambda d, c, x: (d.exp(), c * c, x == 1j), args, fallback=True, tolerance=0
    ).report
    assert "float64" in report.reasons["aten.exp.default"][0] and "complex" in report.reasons["aten.mul.Tensor"][0]
