"""Under precision="fp16", no kernel rounds to halves a constant that they cannot hold."""

import pytest
import torch
import torch.nn.functional as F

import vkcore
from vkcore.testing import assert_same, module_of

USES = {
    "mm": lambda big, x: big @ x.relu(),
    "addmm": lambda big, x: torch.addmm(x[0], big.t(), x.relu()),
    "copied view": lambda big, x: F.linear(big.view(8, 20, 160)[:, : x.shape[1]], x.relu().t()),
    "linear": lambda big, x: F.linear(big, x.relu().t()),
    "convolution": lambda big, x: F.conv1d(big[None], x.relu().t()[..., None]),
    "attention": lambda big, x: F.scaled_dot_product_attention(x.t()[:, :16], big[:, :16].sign(), big[:, :16]),
}


@pytest.mark.parametrize("disable", [[], ["vk-prepack"]])
@pytest.mark.parametrize("use", USES)
def test_a_constant_left_operand_above_the_largest_half(use, disable, tmp_path):
    big, x = torch.randn(160, 160) * 1e5, torch.randn(160, 8)
    model = module_of(lambda x: USES[use](big, x))
    sizes = [{1: torch.export.Dim("columns", min=2, max=16)}]
    program = vkcore.compile(model, (x,), dynamic_shapes=sizes, precision="fp16", disable=disable, fallback=False)
    program.save(tmp_path / "model.vkp")  # a model loaded from a file forgets the constants that it has packed
    with vkcore.load(tmp_path / "model.vkp") as loaded:
        assert_same(loaded(x), model(x), 5e-3)
