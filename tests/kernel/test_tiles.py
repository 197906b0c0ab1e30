import pytest
import torch

from vkcore.kernel import tiles
from vkcore.testing import assert_matches_eager


@pytest.mark.parametrize("shape", tiles._MATRIX_SHAPES, ids=lambda shape: f"{shape.rows}x{shape.cols}")
def test_every_tile_shape_ragged_and_split(shape, monkeypatch):
    """Which tile a product gets depends on the device, so each is forced in turn."""
    monkeypatch.setattr(tiles, "_MATRIX_SHAPES", (shape,))
    monkeypatch.setattr(tiles, "_SPLITS", (3 if shape.rows == shape.cols else 1,))
    layer = torch.nn.Linear(200, 196)
    assert_matches_eager(layer, (torch.randn(131, 200).half().float(),), precision="fp16")
