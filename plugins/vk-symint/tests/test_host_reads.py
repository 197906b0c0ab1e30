import functools

import pytest
import torch

import vkcore
from vkcore.testing import assert_matches_eager, isolated_registry

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


@pytest.fixture(autouse=True)
def plugins():
    with isolated_registry("vk-symint", "vk-aten", "vk-asserts", "vk-prepack"):
        yield


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_items_of_integer_inputs_are_worked_out_on_the_host(dtype):
    def function(x, p):
        a, b = p[0], p[-1]
        tensors = [a + 1, 3 - a, a * 100, -b, a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.abs()]
        tensors += [torch.add(a, b, alpha=3), a.minimum(b), a.clamp(1, 3), a.to(torch.int8), p.sum(), p.max()]
        tensors += [p.amin(), p[1:].view(2, 1).t()[0, 1], (a < b).long(), (p > 2).any().int(), (p != 3).all().int()]
        numbers = [tensor.item() for tensor in tensors] + p.tolist()
        return x * sum(numbers[:8]) + sum(numbers[8:]) + p, numbers

    rows = [[7, 3, 2], [0, 200, 1], [255, 0, 255]] + [[-7, 3, 2], [7, 0, -2]] * dtype.is_signed
    args, *more = [(torch.randn(3), torch.tensor(row, dtype=dtype)) for row in rows]
    program = assert_matches_elementwise(function, args, more_args=more)
    assert program.report.partitions == 1
    assert sum(program.report.ops.values()) <= 4
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="division by zero"):
        model(torch.randn(3), torch.zeros(3, dtype=dtype))


def test_an_item_that_the_gpu_computes_splits_the_program_and_needs_no_pytorch():
    report = assert_matches_elementwise(lambda x: x * (x > 0).sum().item(), [torch.randn(9)]).report
    assert report.partitions == 2
