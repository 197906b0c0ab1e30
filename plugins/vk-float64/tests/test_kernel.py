"""No model can return the bits that the kernel computes, so a pattern puts each operation in place of an xor."""

import math
import types

import mpmath
import numpy as np
import pytest
import torch
from vk_float64 import kernel

import vkcore
from vkcore.plugin import Pattern, Tensor, hookimpl
from vkcore.testing import assert_matches_eager, isolated_registry, module_of

EDGES = [
    0.0,
    5e-324,
    2.2250738585072014e-308,
    1e-160,
    2**-53,
    1 - 2**-53,
    1,
    1 + 2**-52,
    3,
    1e160,
    1.7976931348623157e308,
]
EDGES = np.array([sign * x for x in (*EDGES, math.inf, math.nan) for sign in (1.0, -1.0)])
RANDOM = np.random.default_rng(0)


def on_gpu(operation, left, right=None):
    def replace(match):
        return match.emit(kernel.FLOAT64, [operation, match["a"], None if right is None else match["b"]])

    pattern = Pattern("bits", lambda a, b: a ^ b, [((4,), "int64")] * 2, replace)
    args = [torch.from_numpy(x.view(np.int64).copy()) for x in (left, left if right is None else right)]
    with isolated_registry("vk-float64", extra={"bits": types.SimpleNamespace(vk_pattern=hookimpl(lambda: [pattern]))}):
        program = vkcore.compile(module_of(lambda a, b: a ^ b), args, fallback=False)
        with vkcore.load(program, check=True) as model:
            return model(*args).numpy().view(np.float64)


def any_bits(count):
    return RANDOM.integers(-(2**63), 2**63, count).view(np.float64)


def assert_same_bits(ours, theirs):
    np.testing.assert_array_equal(*(np.where(np.isnan(x), np.nan, x).view(np.int64) for x in (ours, theirs)))


@pytest.mark.parametrize(
    ("operation", "exact"), [("add", np.add), ("sub", np.subtract), ("mul", np.multiply), ("div", np.divide)]
)
def test_arithmetic_is_correctly_rounded(operation, exact):
    near = RANDOM.normal(size=20_000)
    ties = RANDOM.integers(1, 2**27, (2, 20_000)) * 2.0 ** RANDOM.integers(-30, 30, (2, 20_000))
    pairs = [
        [x.ravel() for x in np.meshgrid(EDGES, EDGES)],
        (any_bits(20_000), any_bits(20_000)),
        (near, near * (1 + RANDOM.normal(size=near.size) * 2.0 ** RANDOM.integers(-54, 60, near.size))),
        (near * 1e-308, near[::-1] * 1e-309),
        (near * 1e-308, near[::-1] * 100),
        ties,
    ]
    left, right = map(np.concatenate, zip(*pairs, strict=True))
    with np.errstate(all="ignore"):
        assert_same_bits(on_gpu(operation, left, right), exact(left, right))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_within_two_ulps_at_any_size(name):
    closest = 6381956970095103 * 2.0**797  # to a multiple of pi / 2, of all doubles
    x = np.concatenate([EDGES, any_bits(5000), RANDOM.normal(size=5000), np.arange(999) * math.pi / 4, [closest]])
    ours, is_finite = on_gpu(name, x), np.isfinite(x)
    assert np.isnan(ours[~is_finite]).all()
    np.testing.assert_array_max_ulp(
        ours[is_finite], np.array([float(getattr(mpmath, name)(a)) for a in x[is_finite]]), 2
    )


def test_casts_are_exact():
    def function(ones, floats, halves, integers):
        return (ones * wide).float(), [(x.double() / 3).float() for x in (floats, halves, integers, integers > 0)]

    floats = torch.from_numpy(any_bits(2000).view(np.float32).copy())
    between = floats.double() * (1 + 2.0**-24)
    wide = torch.cat([torch.from_numpy(np.concatenate([EDGES, any_bits(2000)])), between, torch.tensor([1 + 2.0**-24])])
    integers = torch.tensor([0, 1, -7, 2**53 + 1, 2**63 - 1, -(2**63)])
    assert_matches_eager(function, (torch.ones(len(wide)), floats, torch.randn(9).half(), integers), tolerance=0)


@pytest.mark.parametrize(
    ("operation", "dtype", "count"), [("tan", "int64", 1), ("add", "int64", 1), ("add", "int8", 2)]
)
def test_arguments_that_do_not_fit_are_refused(operation, dtype, count):
    x = Tensor.allocate([3], dtype)
    with pytest.raises(ValueError):
        kernel.resize(operation, x, x if count == 2 else None)
