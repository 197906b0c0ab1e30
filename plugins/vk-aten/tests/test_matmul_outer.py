import functools

import torch

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


class Angles(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.rand(1, 16, 1))

    def forward(self, positions):
        return (self.rates @ positions[:, None, :].float()).sin()


def test_angles_from_an_outer_product_stay_exact_under_fp16():
    assert_matches_elementwise(Angles(), (torch.arange(4090, 4110)[None],), precision="fp16", tolerance=1e-5)
