import functools

import pytest
import torch
from torch.export import Dim

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return (x * cos) + (torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin)


def chunked(x, cos, sin):
    a, b = torch.chunk(x, 2, dim=3)
    return sin * torch.cat((-b, a), dim=3) + cos * x


def halves(x, cos, sin):
    a, b = torch.chunk(x, 2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def unbound(x, cos, sin):
    real, imaginary = x.float().reshape((*x.shape[:-1], -1, 2)).unbind(-1)
    turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.stack(turned, dim=-1).flatten(3).type_as(x)


def indexed(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def strided(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def every_two_unbound(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], dim=-1).flatten(3).float() * sin).to(x.dtype)


def every_two(x, cos, sin):
    return x * cos + torch.stack((-x[:, :, :, 1::2], x[:, :, :, ::2]), dim=-1).flatten(-2) * sin


def partial(x, cos, sin):
    return torch.cat([rotate_half(x[..., :6], cos, sin), x[..., 6:]], dim=-1)


# Each form, with the width of its tables for heads of 12.
FORMS = {rotate_half: 12, chunked: 12, halves: 6, unbound: 6, indexed: 6, strided: 6, every_two: 12, partial: 6}
FORMS[every_two_unbound] = 12


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("axis", "dtype"), [(1, torch.float32), (2, torch.float16)])
def test_forms_are_fused(form, axis, dtype):
    """`axis` is the axis of the sequence, which may come before or after that of the heads."""

    def model(q, k, cos, sin):
        q, k = (x.view(x.shape[0], x.shape[1], -1, 12).transpose(1, axis) for x in (q, k))
        cos, sin = cos.unsqueeze(3 - axis), sin.unsqueeze(3 - axis)
        return form(q, cos, sin), form(k, cos, sin)

    def inputs(batch, length):
        return tuple(torch.randn(batch, length, width).to(dtype) for width in (48, 24, FORMS[form], FORMS[form]))

    sizes = {0: Dim("batch", max=4), 1: Dim("length", max=33)}
    program = assert_matches_elementwise(
        model, inputs(2, 5), more_args=[inputs(1, 1), inputs(4, 33)], dynamic_shapes=[sizes] * 4
    )
    assert program.report.ops["vk.rope"] == program.report.rewrites["vk-rope"] == 2
    assert not {"aten.cat.default", "aten.mul.Tensor"} & program.report.ops.keys()


@pytest.mark.parametrize("form", FORMS)
def test_one_tensor_of_one_token(form):
    program = assert_matches_elementwise(
        form, (torch.randn(1, 1, 3, 12), torch.randn(FORMS[form]), torch.randn(FORMS[form]))
    )
    assert program.report.ops["vk.rope"] == 1


@pytest.mark.parametrize(
    ("shape", "table", "count"),
    [((3, 5, 7, 2), (5, 7), 1), ((3, 5, 2), (3, 1), 1), ((2,), (), 1), ((5, 3), (5,), 0), ((1, 2), (5,), 0)],
)
def test_pairs_on_an_axis_of_their_own(shape, table, count):
    def turn(x, cos, sin):
        return torch.stack([x[..., 0] * cos - x[..., 1] * sin, x[..., 0] * sin + x[..., 1] * cos], -1)

    program = assert_matches_elementwise(turn, (torch.randn(shape), torch.randn(table), torch.randn(table)))
    assert program.report.ops.get("vk.rope", 0) == count


class Complex(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(16, 4), torch.randn(16, 4)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turns = self.turns[: x.shape[1]].view(1, x.shape[1], 1, 4)
        return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def test_complex_multiplication_by_a_constant_table():
    options = {"more_args": [(torch.randn(2, 16, 3, 8),)], "dynamic_shapes": ({1: Dim("length", max=16)},)}
    assert assert_matches_elementwise(Complex(), (torch.randn(2, 5, 3, 8),), **options).report.ops["vk.rope"] == 1


LOOKALIKES = {
    "uneven split": lambda x, c, s: x * c + torch.cat((-x[..., 3:], x[..., :3]), -1) * s,
    "other axis": lambda x, c, s: x * c + torch.cat((-x[:, :, 4:], x[:, :, :4]), 2) * s,
    "same half twice": lambda x, c, s: x * c + torch.cat((-x[..., 4:], x[..., 4:]), -1) * s,
    "not swapped": lambda x, c, s: x * c + torch.cat((-x[..., :4], x[..., 4:]), -1) * s,
    "other tensor": lambda x, c, s: x * c + torch.cat((-x[..., 4:], (x + 1)[..., :4]), -1) * s,
    "scaled sum": lambda x, c, s: torch.add(x * c, torch.cat((-x[..., 4:], x[..., :4]), -1) * s, alpha=2),
    "rounded within": lambda x, c, s: x * c + torch.cat((-x[..., 4:], x[..., :4]), -1).bfloat16().float() * s,
    "one angle": lambda x, c, s: rotate_half(x, c[..., :1], s[..., :1]),
    "x broadcasts": lambda x, c, s: rotate_half(x[:, :, :1], c, s),
    "pairs across": lambda x, c, s: torch.stack(
        [x[..., ::2] * c[:, :4] - x[..., 1::2] * s[:, :4], x[..., ::2] * s[:, :4] + x[..., 1::2] * c[:, :4]], -2
    ).flatten(-2),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left_alone(name):
    program = assert_matches_elementwise(
        LOOKALIKES[name], (torch.randn(2, 3, 8, 8), torch.randn(8, 8), torch.randn(8, 8))
    )
    assert "vk.rope" not in program.report.ops


def test_an_intermediate_used_elsewhere_is_still_computed():
    def model(x, cos, sin):
        swapped = torch.cat((-x[..., 4:], x[..., :4]), -1)
        return x * cos + swapped * sin, swapped

    program = assert_matches_elementwise(model, (torch.randn(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)))
    assert program.report.ops["vk.rope"] == program.report.ops["aten.cat.default"] == 1
