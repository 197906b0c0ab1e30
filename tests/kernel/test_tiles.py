"""Each tile shape of a product on matrix units gives PyTorch's result."""

import dataclasses

import pytest
import torch

from vkcore.kernel.call import Call
from vkcore.kernel.tuning import Tiles, Tuning
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.testing import assert_matches_eager


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(200, 228)
        self.convolution = torch.nn.Conv2d(24, 197, 3, stride=(1, 2), padding=(2, 1), dilation=(2, 1))

    def forward(self, x, picture):
        return self.linear(x), self.convolution(picture)


@pytest.mark.parametrize("shape", Tiles().shapes, ids=lambda shape: "x".join(map(str, shape[:3])))
def test_every_tile_shape_ragged_and_split(shape, monkeypatch):
    """Which tile a product gets depends on the device, so the device is tuned to allow only one at a time."""
    splits = 2 if shape.rows == shape.cols else 1
    tuning = Tuning(tiles=Tiles(shapes=(shape,), splits=(splits,)))
    visible, dispatch, seen = PhysicalDevice.visible_features, Call.dispatch, []

    def watch(call, shader, **arguments):
        if not call.features.tile_matrix:
            pytest.skip("this device has no matrix units")
        constants = {name: value for part in arguments.get("parts", ()) for name, value in part.constants.items()}
        if "TILE_SPLITS" in constants:
            seen.append((shader.name, call.features.tile_matrix[0], constants))
        dispatch(call, shader, **arguments)

    monkeypatch.setattr(
        PhysicalDevice, "visible_features", lambda self: dataclasses.replace(visible(self), tuning=tuning)
    )
    monkeypatch.setattr(Call, "dispatch", watch)
    inputs = torch.randn(211, 200), torch.randn(2, 24, 9, 13)
    assert_matches_eager(Products(), tuple(x.half().float() for x in inputs), precision="fp16", elementwise=True)

    assert sorted(name for name, _, _ in seen) == ["convolution_matrix", "matmul_matrix"]
    for _, matrix_size, constants in seen:
        assert constants["TILE_RAGGED"] and not constants["TILE_WHOLE"]
        tile = [constants[key] * 16 // matrix_size for key in ("TILE_ROWS", "TILE_COLS")]
        assert (tile, constants["TILE_SPLITS"]) == ([shape.rows, shape.cols], splits)
