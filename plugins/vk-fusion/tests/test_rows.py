import functools

import torch
from torch import nn
from torch.export import Dim

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


class LastRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(8, eps=1e-5), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, per_row):
        mixed = x.cumsum(1)
        y = mixed + self.down(self.up(self.norm(mixed)).relu()) * per_row
        return y[:, -1:], self.up(x)[..., 2:], (x.sin() + 1)[:, ::2], x.sin()


def test_only_kept_rows_are_computed():
    rows = Dim("rows", min=3, max=9)
    program = assert_matches_elementwise(
        LastRow(),
        (torch.randn(2, 5, 8), torch.randn(5, 1)),
        more_args=[(torch.randn(2, 9, 8), torch.randn(9, 1))],
        dynamic_shapes=({1: rows}, {0: rows}),
    )
    assert sum(node.output.shape[1] == 1 for node in program.graph.find("aten.linear.default")) == 2
