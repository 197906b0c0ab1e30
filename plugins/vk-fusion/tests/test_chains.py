import functools

import pytest
import torch

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def kernels(program):
    """The ops that cost a dispatch."""
    free = ("vk.prepack", "aten.view", "aten.slice", "aten.permute", "aten.unsqueeze", "aten.squeeze")
    return {op: count for op, count in program.report.ops.items() if not op.startswith(free)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_chain_is_one_dispatch(dtype):
    def model(x, y):
        inner = x * 2 + y
        return torch.where(inner > 0.5, inner.tanh(), inner * x).relu()

    program = assert_matches_elementwise(
        model, (torch.randn(3, 5, 7).to(dtype).transpose(0, 1), torch.randn(7).to(dtype))
    )
    assert kernels(program) == {"vk.elementwise": 1}


def test_long_wide_and_shared_chains_are_cut():
    def model(xs):
        total = shared = xs[0].sin() + 1
        for number, x in enumerate(xs * 2):
            total = (total * x + number).cos()
        return total, shared

    program = assert_matches_elementwise(model, ([torch.randn(4, 5) for _ in range(9)],))
    assert 4 <= kernels(program)["vk.elementwise"] <= 8


def test_roundings_and_integers_inside_a_chain_are_kept():
    def model(x, n):
        return (x * 3).half().float() - x * 3, (x * 9).int().float() + 0.5, (n + 1) * 3 - n

    assert_matches_elementwise(model, (torch.randn(50), torch.tensor([2**40 + 1, -7])), tolerance=1e-6)
