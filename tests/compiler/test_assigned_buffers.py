"""A tensor that `forward` assigns to a submodule's buffer is state, as it is in the top module."""

import pytest
import torch
from torch import nn

from vkcore.testing import assert_matches_eager


class Delay(nn.Module):
    """Returns the input of two calls ago."""

    def __init__(self, as_buffers):
        super().__init__()
        for name, start in (("last", torch.ones(3)), ("older", torch.zeros(3))):
            self.register_buffer(name, start) if as_buffers else setattr(self, name, start)

    def forward(self, x):
        oldest, self.older, self.last = self.older, self.last, x * 1.5
        return oldest


class Outer(nn.Module):
    def __init__(self, as_buffers):
        super().__init__()
        self.delay = Delay(as_buffers)
        self.register_buffer("oldest", torch.zeros(3))

    def forward(self, x):
        earlier, self.oldest = self.oldest, self.delay(x)
        return earlier + 1, self.oldest


@pytest.mark.parametrize("module", [Outer(True), nn.Sequential(Delay(True)), nn.Sequential(Delay(False))])
def test_assignments_in_a_submodule(module):
    assert_matches_eager(module, (torch.randn(3),), more_args=[(torch.randn(3),) for _ in range(4)])


@pytest.mark.parametrize(("writes_buffer", "writes_input"), [(True, False), (False, True), (True, True)])
def test_a_buffer_with_the_name_of_an_argument(writes_buffer, writes_input):
    class Namesake(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("x", torch.ones(3))

        def forward(self, x):
            return (self.x.add_(x) if writes_buffer else self.x) * (x.mul_(2) if writes_input else x)

    assert_matches_eager(Namesake(), (torch.randn(3),), more_args=[(torch.randn(3),)])
