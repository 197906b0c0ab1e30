"""A packed weight stands for exactly the matrix that it was made from, in NumPy, in a module and in a program."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import vkcore
from vkcore import VkcoreError
from vkcore.plugin import PackedWeight, WeightFormat, set_packed_weight
from vkcore.testing import assert_matches_eager

RNG = np.random.default_rng(0)
CODES, SCALES = RNG.integers(16, size=(3, 64), dtype=np.uint8), RNG.normal(size=(3, 2)).astype(np.float16)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_every_format_gives_back_its_matrix(bits, dtype):
    runs = [(16, 0), (32, 0), (96, 0), (96, 32), (96, 16), (96, 96)]
    for (group, run), has_offsets, has_table in itertools.product(runs, (False, True), (False, True)):
        codes = RNG.integers(1 << bits, size=(5, 288), dtype=np.uint8)
        floats = RNG.normal(size=(2, 5, 288 // group)).astype(dtype)
        factors = RNG.integers(-128, 128, (2, 5, 288 // (run or 288)), dtype=np.int8)
        table = RNG.normal(size=1 << bits).astype(np.float32)
        parts = {"table": table} if has_table else {"zero": 3}
        parts |= {"offsets": floats[1]} if has_offsets else {}
        parts |= dict(zip(("scale_factors", "offset_factors")[: 1 + has_offsets], factors, strict=False)) if run else {}
        scale, offset = floats.astype(np.float32).repeat(group, 2) * (factors.repeat(run, 2) if run else 1)
        expected = scale * (table[codes] if has_table else codes.astype(np.float32) - 3) + has_offsets * offset
        weight = PackedWeight.pack(codes, floats[0], bits=bits, **parts)
        assert weight.shape == codes.shape and WeightFormat.parse(str(weight.format)) == weight.format
        np.testing.assert_array_equal(weight.dequantize(), expected)
        joined = PackedWeight.concatenate([weight.rows(np.array([4, 0])), weight.rows(slice(1, 3))])
        np.testing.assert_array_equal(joined.dequantize(), expected[[4, 0, 1, 2]])


def test_the_layout_of_saved_files():
    weight = PackedWeight.pack(np.arange(32, dtype=np.uint8)[None], np.float16([[2]]), bits=5)
    assert weight.codes.tobytes().hex() == "20643175a8ecb9fd" * 2 + "f0f0f0f0" + "00" * 12
    assert weight.scales.tobytes().hex() == "0040"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"codes": CODES.astype(np.int8)}, "uint8 matrix"),
        ({"codes": CODES[:, :48]}, "multiple of 32"),
        ({"codes": CODES + 16}, "more than 4 bits"),
        ({"bits": 3}, "not 3"),
        ({"zero": 16}, "zero point 16"),
        ({"scales": SCALES[:2]}, "do not divide"),
        ({"scales": SCALES.repeat(4, 1)}, "not of 8"),
        ({"scales": SCALES.astype(np.float64)}, "not float64"),
        ({"offsets": SCALES.astype(np.float32)}, "shape and dtype"),
        ({"offset_factors": np.ones((3, 2), np.int8)}, "factors are int8"),
        ({"table": [1.0] * 15}, "each of the 16 codes"),
    ],
)
def test_what_cannot_be_packed(changes, message):
    with pytest.raises(VkcoreError, match=message):
        PackedWeight.pack(**{"codes": CODES, "scales": SCALES, "bits": 4} | changes)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"bits": 4, "group_size": 0}', '{"bits": 4.0, "group_size": 32}'])
def test_text_that_is_no_format(text):
    with pytest.raises(ValueError):
        WeightFormat.parse(text)


def test_a_module_runs_eagerly_and_without_packed_kernels():
    weight, columns = PackedWeight.pack(CODES, SCALES, bits=4, table=RNG.normal(size=16)), RNG.permutation(64)
    layer, x = torch.nn.Linear(64, 3), torch.randn(2, 64)
    set_packed_weight(layer, "weight", weight, columns=columns)
    layer.half().float()
    np.testing.assert_array_equal(layer.weight, weight.dequantize()[:, columns])
    report = assert_matches_eager(layer, (x,), plugins=["vk-aten", "vk-prepack"]).report
    assert "widened to floats" in str(report)
    with vkcore.load(vkcore.compile(layer, (x,), plugins=[])) as model:
        torch.testing.assert_close(model(x), layer(x))
