import copy
import functools

import pytest
import torch
from torch import nn
from vk_linear4bit import dequantized

import vkcore
from vkcore.testing import assert_matches_eager, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def as_quantized(model, group_size=32):
    reference = copy.deepcopy(model)
    for weight in reference.parameters():
        if weight.ndim == 2 and weight.shape[1] % group_size == 0:
            weight.data = dequantized(weight, group_size).to(weight.dtype)
    return reference


def check(model, args, group_size=32, **options):
    reference = as_quantized(model, group_size)
    return assert_matches_elementwise(
        model, args, reference=reference, quantize="int4", group_size=group_size, **options
    )


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2001, 128), nn.Linear(128, 2001, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


def test_a_tied_weight_is_stored_once_at_four_and_a_half_bits(tmp_path):
    program = check(Tied(), (torch.tensor([[0, 2000, 7]]),))
    assert program.report.ops == {"vk.embedding4bit": 1, "vk.linear4bit": 1}
    program.save(tmp_path / "tied.vkp")
    packed_bytes = 2001 * 128 * 4.5 / 8
    assert (tmp_path / "tied.vkp").stat().st_size < packed_bytes + 4096
    with vkcore.load(program, check=False) as model:
        assert model.stats["device_bytes"] < packed_bytes + 100_000
        for index in (2001, -1):
            with pytest.raises(vkcore.VkcoreError, match=f"index {index} is out of range"):
                model(torch.tensor([[0, index, 7]]))


def test_layers_that_cannot_be_quantized_stay_float_and_say_so():
    program = check(nn.Sequential(nn.Linear(33, 64), nn.Linear(64, 3)), (torch.randn(2, 33),))
    assert program.report.ops["vk.linear4bit"] == program.report.ops["aten.linear.default"] == 1
    assert "0.weight stays float: its 33 columns" in str(program.report)
    huge = nn.Linear(32, 2)
    huge.weight.data[0, 0] = 1e9
    assert "stays float" in str(assert_matches_elementwise(huge, (torch.randn(1, 32),), quantize="int4").report)


@pytest.mark.parametrize("options", [{"quantize": "int3"}, {"quantize": "int4", "group_size": 48}])
def test_bad_options_are_refused(options):
    with pytest.raises(vkcore.VkcoreError, match="must be"):
        vkcore.compile(module_of(lambda x: x + 1), (torch.ones(1),), **options)


def test_it_needs_no_other_plugin():
    program = check(nn.Linear(64, 5), (torch.randn(2, 3, 64),), plugins=["vk-linear4bit"])
    assert program.report.ops == {"vk.linear4bit": 1}


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 5))

    def forward(self, x):
        return x @ self.weight


def test_a_weight_stored_the_other_way_round():
    model = Transposed()
    rounded = dequantized(model.weight.T).T
    program = assert_matches_elementwise(model, (torch.randn(2, 32),), reference=lambda x: x @ rounded, quantize="int4")
    assert program.report.ops["vk.linear4bit"] == 1
