"""Work that changes nothing, or that is done twice, leaves the graph."""

import torch

import vkcore


class Layers(torch.nn.Module):
    def forward(self, x, keep):
        grown = torch.cat([torch.zeros(0), x])
        masked = [torch.where(keep, grown, fill) for fill in (-9.0, -9.0, 0.0, -0.0)]
        return masked[0] * masked[1], 1 / masked[2], 1 / masked[3]


def test_ops_on_equal_numbers_are_merged_and_a_cat_with_nothing_is_dropped(basic_plugins):
    inputs = torch.randn(3), torch.tensor([True, False, True])
    program = vkcore.compile(Layers(), inputs, fallback=False)
    assert program.report.ops["aten.where.self"] == 3
    assert "aten.cat.default" not in program.report.ops
    with vkcore.load(program) as model:
        torch.testing.assert_close(model(*inputs), Layers()(*inputs))
