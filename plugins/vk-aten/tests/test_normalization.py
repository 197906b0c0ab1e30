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


@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (12, 12), (80, 8), (6, 2)])
def test_group_norm_of_channels_last_images(channels, groups):
    def function(x, weight):
        x = x.permute(0, 3, 1, 2)
        return F.silu(F.group_norm(x, groups, weight, weight * 2)), F.group_norm(x.flatten(2), groups)

    def inputs(height):
        return torch.randn(2, height, 7, channels) * torch.rand(channels).add(0.5) + 5, torch.randn(channels)

    shapes, others = ({1: torch.export.Dim("height", max=3000)}, None), map(inputs, (1, 19, 2900 * 4 // channels))
    # PyTorch's own channels-last kernel loses digits to a large mean.
    exact = lambda *args: tuple(y.float() for y in function(*(x.double() for x in args)))  # noqa: E731
    program = assert_matches_eager(
        function, inputs(4), more_args=others, dynamic_shapes=shapes, reference=exact, tolerance=5e-6
    )
    assert sum(bool(node.epilogue) for node in program.graph.find("aten.native_group_norm.default")) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_group_with_a_large_mean_or_no_spread_keeps_its_digits(dtype):
    x = torch.randn(1, 300, 8)
    x[..., :2], x[..., 2:4], x[0, 7, 4] = 0.1, x[..., 2:4] * 8 + 3000, torch.nan
    function = lambda x: F.group_norm(x.transpose(1, 2), 4)  # noqa: E731
    assert_matches_eager(function, (x.to(dtype),), reference=lambda x: function(x.double()).to(dtype))


def test_an_activation_stays_apart_from_a_group_norm_whose_statistics_are_read():
    def function(x):
        y, mean, scale = torch.ops.aten.native_group_norm(x, None, None, 2, 4, 9, 2, 1e-5)
        return y.relu(), mean.relu(), scale

    assert_matches_elementwise(function, (torch.randn(2, 4, 9),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_layer_norms_of_rows_that_one_subgroup_holds(dtype):
    def function(*rows):
        return [F.layer_norm(x, x.shape[1:], *affine) for x in rows for affine in ((), (x[0], x[1]))]

    assert_matches_elementwise(function, [torch.randn(19, width).to(dtype) + 2 for width in (4, 36, 192)])
