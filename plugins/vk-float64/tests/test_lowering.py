import pytest
import torch
from torch.export import Dim

from vkcore.testing import assert_does_not_fire, assert_matches_eager


def test_rotary_tables_keep_their_phase_at_far_positions():
    def tables(positions):
        rates = 1.0 / 10_000 ** (torch.arange(0, 16, 2, dtype=torch.float64) / 16)
        angles = torch.outer(positions, rates)
        cos, sin = (x.repeat_interleave(2, 1, output_size=16) for x in (angles.cos() * 1.1, angles.sin()))
        return torch.cat([cos, sin], -1).float(), (rates[:, None] @ positions[None].double()).sin().half()

    near, far = (torch.arange(5),), (torch.arange(9) + 2**40,)
    options = {"dynamic_shapes": ({0: Dim("n")},), "elementwise": True, "tolerance": 2e-7, "atol": 0}
    assert assert_matches_eager(tables, near, more_args=[far], **options).report.partitions == 1


def test_arithmetic_gives_eagers_bits():
    def function(x):
        wide, n = x.double(), x.shape[0]
        steps = torch.arange(n, dtype=torch.float64)[:, None] / n
        chosen = torch.where(x > 0, 1 / wide, torch.full_like(wide, 0.1))
        written = torch.zeros_like(x)
        written[:, ::2] = (wide * wide)[:, 1::2]
        return ((wide + 1e9) - 1e9 - wide).float(), (2 - chosen * -steps).bfloat16(), written, x * (wide[0, 0] / 3)

    more = [(torch.randn(7, 4),)]
    assert_matches_eager(function, (torch.randn(3, 4),), more_args=more, dynamic_shapes=({0: Dim("n")},), tolerance=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double() * 3,
        lambda x: (x.double() * 3).exp().float(),
        lambda x: (x.double() * 3).long(),
        lambda x: (x.double() @ x.double()).float(),
        lambda x: torch.add(x.double(), x, alpha=3).float(),
    ],
)
def test_other_float64_work_stays_in_pytorch_as_a_whole(function):
    report = assert_does_not_fire("vk-float64", function, (torch.randn(3, 3),)).report
    assert report.partitions == 0 and any("float64 ops stay in PyTorch" in note for note in report.notes)
