"""Reductions, scans, sorts and norms, on each side of the sizes at which their kernels change."""

import math

import pytest
import torch
import torch.nn.functional as F

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of


def with_specials(*shape):
    x = torch.randn(shape).mul(3).round()  # ties too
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

    assert_matches_eager(function, (torch.randn(3, 5, 37, 2), torch.randint(-(2**62), 2**62, (5, 9))))


@pytest.mark.parametrize("width", [5, 20_001])
def test_nan_infinities_and_ties(width):
    def function(x):
        return x.max(1), x.argmin(1), x.t().argmax(1), x.sum(1), x.softmax(1), x.log_softmax(1), x.cummax(1)

    assert_matches_eager(function, (with_specials(6, width),))


def test_every_width_of_a_row():
    def function(x, weight):
        return (x * 40).softmax(1), x.t().log_softmax(0), F.layer_norm(x + 50, x.shape[1:], weight, weight), x.mean(1)

    def inputs(width):
        return torch.randn(3, width), torch.randn(width)

    width = torch.export.Dim("width", max=10_000)
    others = map(inputs, (2, 257, 1025, 8192, 8193))
    assert_matches_eager(function, inputs(16), more_args=others, dynamic_shapes=({1: width}, {0: width}))


@pytest.mark.parametrize("side", [3, 70])
def test_norms_give_their_statistics(side):
    def function(x, w):
        aten = torch.ops.aten
        return (
            aten.native_group_norm(x, w, w * 2, 2, 4, side * side, 2, 1e-5),
            aten.native_layer_norm(x, x.shape[1:], None, None, 1e-5),
            aten._native_batch_norm_legit(x, w, None, True, 0.1, 1e-5),
            F.batch_norm(x, w, w * w, None, w),
        )

    assert_matches_eager(function, (torch.randn(2, 4, side, side) + 3, torch.randn(4)))


def test_scans_sorts_and_searches_at_every_length():
    def function(x, n):
        ordered = x.sort(dim=0, stable=True)
        return (
            (n.cumsum(1), (n.t() % 3 + 1).cumprod(0), n.float().cumsum(1), n.float().sin().logcumsumexp(1)),
            (ordered, n.sort(dim=1, descending=True, stable=True), x.topk(2, dim=0).values),
            torch.searchsorted(n[0].sort().values, n, right=True),
        )

    def inputs(length):
        return with_specials(length, 3), torch.randint(-(2**40), 2**40, (2, length)) // 2**34

    length = torch.export.Dim("length", min=4, max=10_000)
    others = map(inputs, (65, 1024, 4099))
    assert_matches_eager(function, inputs(7), more_args=others, dynamic_shapes=({0: length}, {1: length}))


def test_top_k_of_a_vocabulary():
    assert_matches_eager(lambda x: (x.topk(50), x.topk(700, largest=False)), (torch.randperm(30_011).float()[None],))


@pytest.mark.slow
def test_tens_of_millions_of_elements():
    def function(x):
        return x.sum(), x.argmax(), x.var(), x.view(-1, 2).mean(0), (x > 0.5).cumsum(0)[-3:], x.flip(0)[:3]

    x = torch.rand(40_000_002)  # past 128 MiB
    x[-5] = 2
    with vkcore.load(vkcore.compile(module_of(function), (x,), fallback=False), check=False) as model:
        exact = [y.float() if y.is_floating_point() else y for y in function(x.double())]
        assert_same(model(x), tuple(exact), tolerance=1e-6)
