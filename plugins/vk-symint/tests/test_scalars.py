import functools

import pytest
import torch
from torch.export import Dim

from vkcore.testing import assert_matches_eager, isolated_registry

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


@pytest.fixture(autouse=True)
def plugins():
    with isolated_registry("vk-symint", "vk-aten", "vk-asserts", "vk-prepack"):
        yield


def test_arithmetic_on_sizes_and_plain_integers():
    def function(x, n):
        rows = x.shape[0]
        numbers = n + rows, n - rows, n * rows, (n - 9) // rows, (n - 9) % rows, -n, n < rows, n == rows, n >= rows
        return x * n, torch.sym_min(n, rows), torch.sym_max(n, rows), *numbers

    more = [(torch.randn(rows), n) for rows, n in ((2, 2), (7, 0), (3, 100))]
    shapes = ({0: Dim("rows", min=1, max=9)}, Dim.DYNAMIC)
    program = assert_matches_elementwise(function, (torch.randn(5), 4), more_args=more, dynamic_shapes=shapes)
    assert program.report.partitions == 1
