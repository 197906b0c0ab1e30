from functools import partial

import pytest
import torch

import vkcore
from vkcore.testing import assert_matches_eager

slow = partial(pytest.param, marks=pytest.mark.slow)
EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.75, -1234.5, 1e-42, -1e-45, 1.2e-38, 3.4028234e38, torch.inf, -torch.inf])


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.int64), slow(torch.bool)], ids=str)
def test_mode_and_nonzero_static(dtype):
    def function(x):
        modes = x.mode(), x.mode(0, keepdim=True), x[0, 0, 0].mode(), x[:, :1].mode(1)
        found = [torch.nonzero_static(x, size=size, fill_value=-7) for size in (0, 5, 200)]
        return modes, found, torch.nonzero_static(x[:0], size=2)

    assert_matches_eager(function, (torch.randint(-1, 3, (4, 3, 11)).to(dtype),), elementwise=True)


def test_the_parts_of_a_float_are_exact():
    def function(x, exponent):
        mantissa, power = x.frexp()
        bits = [item.view(torch.int32) for item in (mantissa, torch.nextafter(x, x.unsqueeze(1)))]
        return bits, power, x.half().frexp(), torch.ldexp(x[:6], exponent).view(torch.int32)

    assert_matches_eager(function, (EDGES, torch.tensor([[-400], [-100], [0], [5], [128], [400]])), elementwise=True)


def test_nan_and_a_fractional_exponent():
    def function(x):
        return x.frexp().mantissa, torch.nextafter(x, x.unsqueeze(1)), torch.ldexp(x, x.unsqueeze(1))

    assert_matches_eager(function, (torch.tensor([torch.nan, 1.5, -3.25]),), elementwise=True)


@pytest.mark.parametrize("initial", [None, slow(0.5)])
def test_segments(initial):
    def function(x, lengths, offsets):
        kinds = ("sum", "mean", "max", "min", "prod")
        by_length = [torch.segment_reduce(x, kind, lengths=lengths, axis=1, initial=initial) for kind in kinds]
        return by_length, torch.segment_reduce(x[0], "mean", offsets=offsets, initial=initial)

    args = torch.randn(2, 7, 3), torch.tensor([[2, 0, 5], [0, 6, 1]]), torch.tensor([1, 3, 3, 6])
    program = assert_matches_eager(function, args, elementwise=True)
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="lengths"):
        model(args[0], args[1] + 1, args[2])


def test_a_histogram_over_the_range_of_its_data():
    more = [(torch.full((50,), 3.0),)]
    program = assert_matches_eager(lambda x: x.histc(7), (torch.randn(50),), more_args=more, elementwise=True)
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="not finite"):
        model(torch.full((50,), torch.inf))
