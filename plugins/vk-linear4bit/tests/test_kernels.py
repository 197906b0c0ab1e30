import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore

check = runpy.run_path(str(Path(__file__).with_name("quantized_reference.py")))["check"]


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


@pytest.mark.parametrize("cols", [37, 17_000])
def test_up_to_two_matrices_of_rows(cols):
    """On a GPU whose matrices' layout is known, this runs the variant that fills them in registers."""
    check(
        nn.Linear(160, cols),
        (torch.randn(5, 160),),
        more_args=[(torch.randn(rows, 160),) for rows in (3, 8, 9, 16, 17, 32)],
        dynamic_shapes=({0: Dim("rows", max=32)},),
        precision="fp16",
    )


def test_a_few_rows_whose_depth_is_split_between_workgroups():
    """The subgroups share the input through shared memory. The last split is short, and ends inside a step."""
    depth = 16_480
    check(
        nn.Linear(depth, 133),
        (torch.randn(5, depth),),
        more_args=[(torch.randn(rows, depth),) for rows in (15, 31)],
        dynamic_shapes=({0: Dim("rows", max=32)},),
        precision="fp16",
    )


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
