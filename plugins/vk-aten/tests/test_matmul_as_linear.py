import functools

import torch
import torch.nn.functional as F

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PLUGINS = ["vk-aten"]


class Conv1D(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.bias = torch.nn.Parameter(torch.randn(6, 10)), torch.nn.Parameter(torch.randn(10))

    def forward(self, x):
        y = torch.addmm(self.bias, x.view(-1, 6), self.matrix).view(*x.shape[:-1], 10)
        return y @ self.matrix.T, F.linear(y, self.matrix), torch.addmm(self.bias, x[0], self.matrix, alpha=2)


def test_products_with_constants_become_linear():
    model, args = Conv1D(), [torch.randn(2, 5, 6)]
    ops = assert_matches_elementwise(model, args, plugins=PLUGINS).report.ops
    assert ops["aten.addmm.default"] == 1 and "aten.mm.default" not in ops and "aten.view.default" not in ops
    ops = assert_matches_elementwise(model, args, plugins=PLUGINS, disable=["vk-aten:as-linear"]).report.ops
    assert (ops["aten.addmm.default"], ops["aten.mm.default"]) == (2, 1)
