"""Every kernel, for each part of the weight format, beside eager PyTorch on the unpacked weight."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from vkcore.plugin import Call, PackedWeight, WeightFormat, set_packed_weight, tuning
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.testing import assert_matches_eager

# Between them these take every way to load codes, scales and factors. The second item says if there is a table.
FORMATS = [
    (WeightFormat(4, 96, 0, "float16", True, 32), False),
    (WeightFormat(4, 16, 3, "float32", True), False),
    (WeightFormat(4, 32, 0, "bfloat16"), True),
    (WeightFormat(5, 32, 0, "float16", True), False),
    (WeightFormat(5, 96, 16, "bfloat16", True, 16), False),
    (WeightFormat(6, 96, 32, "float16", False, 16), False),
    (WeightFormat(6, 16, 31, "float16"), False),
    (WeightFormat(8, 96, 128, "float16", False, 32), False),
    (WeightFormat(8, 96, 0, "float32", True), False),
    (WeightFormat(8, 96, 0, "float32"), True),
]
DEPTH = 1248  # 39 blocks: more than a subgroup has lanes, and an odd number


def random_weight(format, has_table=False, rows=37, depth=DEPTH, size=0.05):
    rng, levels = np.random.default_rng(rows), 1 << format.bits
    floats = rng.normal(size=(2, rows, depth // format.group_size)) * size / (64 if format.factor_size else 1)
    floats[0] /= levels
    scales, offsets = floats.astype(ml_dtypes.bfloat16 if format.scale_dtype == "bfloat16" else format.scale_dtype)
    parts = {"offsets": offsets} if format.has_offsets else {}
    if format.factor_size:
        factors = rng.integers(-128, 128, (2, rows, depth // format.factor_size), dtype=np.int8)
        parts |= {"scale_factors": factors[0], "offset_factors": factors[1] if format.has_offsets else None}
    table = rng.normal(size=levels) * levels if has_table else None
    codes = rng.integers(levels, size=(rows, depth), dtype=np.uint8)
    return PackedWeight.pack(codes, scales, bits=format.bits, zero=format.zero, table=table, **parts)


def kernels_of(program):
    return {op: count for op, count in program.report.ops.items() if op != "vk.prepack"}


def packed(layer, weight, **options):
    set_packed_weight(layer, "weight", weight, **options)
    return layer


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("format", "has_table"), FORMATS, ids=lambda item: "-".join(map(str, np.ravel(item))))
def test_one_row_and_many(format, has_table, precision):
    program = assert_matches_eager(
        packed(nn.Linear(DEPTH, 37), random_weight(format, has_table)),
        (torch.randn(3, DEPTH),),
        more_args=[(torch.randn(rows, DEPTH),) for rows in (1, 7, 33)],
        dynamic_shapes=({0: Dim("rows", max=33)},),
        precision=precision,
        elementwise=True,
    )
    assert kernels_of(program) == {f"vk.linear{format.bits}bit": 1}


# A software driver takes half a minute to compile each of the widest tiles.
@pytest.mark.parametrize("case", [pytest.param(n, marks=[pytest.mark.slow] * (n < 4)) for n in range(len(FORMATS))])
def test_tiles_that_unpack_in_registers(case, monkeypatch):
    """Each tile shape runs ragged with a split depth, and whole. Only a GPU with a known layout skips shared memory."""
    shape, is_whole = tuning.DIRECT_TILES.shapes[case // 2], bool(case % 2)
    tiles = dataclasses.replace(tuning.DIRECT_TILES, shapes=(shape,), splits=(1 if is_whole else 3,))
    tuned, seen = tuning.Tuning(direct_tiles=tiles, always_direct=True), []
    visible, dispatch = PhysicalDevice.visible_features, Call.dispatch

    def watch(call, shader, **arguments):
        if call.features.matrix_size**2 != 8 * call.features.subgroup_size:
            pytest.skip("this device has no matrix units with eight elements for each lane")
        seen.append(shader.name)
        dispatch(call, shader, **arguments)

    monkeypatch.setattr(PhysicalDevice, "visible_features", lambda it: dataclasses.replace(visible(it), tuning=tuned))
    monkeypatch.setattr(Call, "dispatch", watch)
    rows, cols, depth = (128, 2 * shape.cols, 384) if is_whole else (131, shape.cols + 37, DEPTH)
    layer = packed(nn.Linear(depth, cols), random_weight(*FORMATS[case], rows=cols, depth=depth))
    assert_matches_eager(layer, (torch.randn(rows, depth),), precision="fp16", elementwise=True)
    assert "matmul_direct" in seen


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(packed(nn.Embedding(37, DEPTH), random_weight(*item)) for item in FORMATS)

    def forward(self, ids):
        return [table(ids) for table in self.tables], [table.weight for table in self.tables[::4]]


def test_rows_are_looked_up_and_whole_matrices_unpacked():
    program = assert_matches_eager(Tables(), (torch.tensor([[36, 0, 5]]),), tolerance=1e-6)
    assert program.report.ops["vk.embedding8bit"] == program.report.ops["vkcore.dequantize.default"] == 3


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_scales_outside_the_range_of_halves(size):
    layer = packed(
        nn.Linear(96, 37, bias=False), random_weight(WeightFormat(8, 96, 128, "float32"), depth=96, size=size)
    )
    assert_matches_eager(layer, (torch.randn(9, 96),), precision="fp16")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        weight = random_weight(*FORMATS[0])
        self.table, self.head = packed(nn.Embedding(37, DEPTH), weight), packed(nn.Linear(DEPTH, 37), weight)

    def forward(self, ids):
        x = self.table(ids)
        return self.head(x), x @ self.head.weight.T


def test_a_tied_weight_is_stored_once_and_products_are_layers():
    program = assert_matches_eager(Tied(), (torch.tensor([[1, 2, 3], [4, 5, 6]]),))
    assert kernels_of(program) == {"vk.embedding4bit": 1, "vk.linear4bit": 2}
    assert len({node["packed"] for node in program.graph.nodes if node.plugin == "vk-linear4bit"}) == 1


def test_reordered_columns_reorder_the_input():
    columns = np.random.default_rng(0).permutation(DEPTH)
    layer = packed(nn.Linear(DEPTH, 37), random_weight(*FORMATS[0]), columns=columns)
    program = assert_matches_eager(layer, (torch.randn(2, 3, DEPTH),), elementwise=True)
    assert kernels_of(program) == {"aten.index_select.default": 1, "vk.linear4bit": 1}
