import copy

import gguf
import pytest
import torch
from torch import nn
from torch.export import Dim
from vk_linear4bit import dequantized

import vkcore
from vkcore.testing import assert_matches_eager, module_of


def as_quantized(model, group_size=32):
    reference = copy.deepcopy(model)
    for weight in reference.parameters():
        if weight.ndim == 2 and weight.shape[1] % group_size == 0:
            weight.data = dequantized(weight, group_size).to(weight.dtype)
    return reference


def check(model, args, group_size=32, **options):
    reference = as_quantized(model, group_size)
    return assert_matches_eager(model, args, reference=reference, quantize="int4", group_size=group_size, **options)


def test_weights_equal_those_of_ggufs_q4_0():
    weight = torch.randn(9, 256)
    weight[0] = 0
    kind = gguf.GGMLQuantizationType.Q4_0
    assert torch.equal(
        dequantized(weight), torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    )


@pytest.mark.parametrize(("precision", "hidden"), [("fp32", ""), ("fp16", ""), ("fp16", "matrix,dot")])
@pytest.mark.parametrize(
    ("depth", "cols", "group_size"), [(32, 1, 32), (576, 131, 64), (1152, 70, 128), (17440, 6, 32)]
)
def test_one_row_a_few_and_many(precision, hidden, depth, cols, group_size, monkeypatch):
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", hidden)
    program = check(
        nn.Linear(depth, cols, bias=cols != 70),
        (torch.randn(3, depth),),
        group_size,
        more_args=[(torch.randn(rows, depth),) for rows in (0, 1, 4, 5, 130 if depth < 2000 else 9)],
        dynamic_shapes=({0: Dim("rows", max=130)},),
        precision=precision,
    )
    assert program.report.ops["vk.linear4bit"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 9])
def test_narrow_graphs_and_strided_inputs(dtype, rows):
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 5)).to(dtype)
    check(model, (torch.randn(64, rows, dtype=dtype).T,))


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_the_mat_vec_keeps_float32s_range(size):
    check(nn.Linear(64, 8, bias=False), (torch.randn(1, 64) * size,), precision="fp16")


def test_nan_reaches_the_result():
    x = torch.randn(2, 64)
    x[0, 37] = torch.nan
    check(nn.Linear(64, 8), (x,), precision="fp16")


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
    assert "stays float" in str(assert_matches_eager(huge, (torch.randn(1, 32),), quantize="int4").report)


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
    program = assert_matches_eager(model, (torch.randn(2, 32),), reference=lambda x: x @ rounded, quantize="int4")
    assert program.report.ops["vk.linear4bit"] == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_head_so_wide_that_workgroups_take_turns(precision):
    check(nn.Linear(96, 20_003), (torch.randn(2, 96),), precision=precision)


def test_int32_indices_are_checked_too():
    ids = torch.tensor([0, 6], dtype=torch.int32)
    with vkcore.load(check(nn.Embedding(7, 32), (ids,))) as model:
        for index in (7, -1):
            with pytest.raises(vkcore.VkcoreError, match=f"index {index} is out of range"):
                model(torch.tensor([0, index], dtype=torch.int32))


class ConstantInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 8)
        self.register_buffer("big", torch.randn(20, 64) * 1e5)

    def forward(self, x):
        return self.layer(self.big[: x.shape[0]]) + x


def test_a_constant_input_above_the_largest_half():
    sizes = ({0: Dim("rows", min=2, max=16)},)
    program = check(ConstantInput(), (torch.randn(9, 8),), dynamic_shapes=sizes, precision="fp16")
    assert program.report.ops["vk.linear4bit"] == 1
