import functools

import pytest
import torch
import torch.nn.functional as F

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def softmax(x, weight):
    return (x * 40).softmax(1)


def sums(x, weight):
    return x.t().log_softmax(0), F.layer_norm(x + 50, x.shape[1:], weight, weight), x.mean(1)


# A softmax must get even its tiniest results right. The others subtract numbers near 50, so they need some atol.
@pytest.mark.parametrize(("function", "atol"), [(softmax, 0), (sums, 2e-4)])
def test_every_width_of_a_row(function, atol):
    def inputs(width):
        return torch.randn(3, width), torch.randn(width)

    width = torch.export.Dim("width", max=10_000)
    others, shapes = map(inputs, (2, 257, 1025, 8192, 8193)), ({1: width}, {0: width})
    assert_matches_elementwise(function, inputs(16), more_args=others, dynamic_shapes=shapes, atol=atol)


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

    assert_matches_elementwise(function, (torch.randn(2, 4, side, side) + 3, torch.randn(4)))
