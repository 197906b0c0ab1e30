import numpy as np
import pytest

from vkcore.runtime.matrix_layout import element_places, features_of
from vkcore.runtime.vulkan.device import open_device


def test_the_probe_finds_each_element_once():
    device = open_device(None)
    features = device.physical.features
    if features.matrix_size**2 != 8 * features.subgroup_size:
        pytest.skip("this driver has no matrices of eight elements a lane")
    places = element_places(device)
    if (places >= 0).any():  # Some drivers give each lane a second copy of an operand.
        assert (np.sort(places.reshape(4, -1)) == np.arange(features.matrix_size**2)).all()
    assert features_of(device).known_layout == ("NVIDIA" in device.physical.driver)


def test_the_layout_can_be_hidden(monkeypatch):
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", "layout")
    assert not features_of(open_device(None)).known_layout
