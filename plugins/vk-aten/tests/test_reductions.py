import functools
import math

import pytest
import torch

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def with_specials(*shape):
    x = torch.randn(shape).mul(3).round()  # Rounding makes many elements equal.
    x[0, 1], x[1, 2], x[2, 0], x[3], x[0, -1] = math.nan, math.inf, -math.inf, -math.inf, math.nan
    return x


def test_any_axes_of_any_layout():
    def function(x, n):
        y = x.permute(2, 0, 3, 1)[::2]
        return (
            (y.sum(), y.sum((0, -1), keepdim=True), y.mean(1), y.amin((1, 2)), y.argmax(), y.min(-2), y.var((0, 3))),
            (x[0, 0, 0, 0].sum(0), x[0, 0, 0, 0].argmin(), x[:, :0].sum(1), x[:, :0].mean(1), x[:, :0].prod(1)),
            (n.sum(1), n.prod(0), n.amax(), n.argmin(1), (n > 0).all(0), n.any(), x.sum(1, dtype=torch.int32)),
        )

    assert_matches_elementwise(function, (torch.randn(3, 5, 37, 2), torch.randint(-(2**62), 2**62, (5, 9))))


@pytest.mark.parametrize("width", [5, 20_001])
def test_nan_infinities_and_ties(width):
    def function(x):
        return x.max(1), x.argmin(1), x.t().argmax(1), x.sum(1), x.softmax(1), x.log_softmax(1), x.cummax(1)

    assert_matches_elementwise(function, (with_specials(6, width),))


@pytest.mark.slow
def test_tens_of_millions_of_elements():
    def function(x):
        return x.sum(), x.argmax(), x.var(), x.view(-1, 2).mean(0), (x > 0.5).cumsum(0)[-3:], x.flip(0)[:3]

    x = torch.rand(40_000_002)  # This is over 128 MiB, the most that a descriptor reaches on lavapipe.
    x[-5] = 2
    with vkcore.load(vkcore.compile(module_of(function), (x,), fallback=False), check=False) as model:
        exact = [y.float() if y.is_floating_point() else y for y in function(x.double())]
        assert_same(model(x), tuple(exact), tolerance=1e-6)
