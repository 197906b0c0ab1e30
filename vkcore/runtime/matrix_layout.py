"""Finds out which lane holds which element of a cooperative matrix. Vulkan leaves that to the driver."""

from contextlib import closing
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from vkcore.kernel.features import Features
from vkcore.kernel.shader import LIBRARY, Shader
from vkcore.runtime.vulkan.commands import Commands, Fence
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.heaps import Home
from vkcore.runtime.vulkan.memory import Buffer
from vkcore.runtime.vulkan.physical import hidden_features
from vkcore.runtime.vulkan.pipelines import Variant

_PROBE = Shader(LIBRARY, "probe_layout")
_known: WeakKeyDictionary[Device, bool] = WeakKeyDictionary()


def features_of(device: Device) -> Features:
    """The device's visible features, with `known_layout` filled in."""
    features = device.physical.visible_features()
    if (features.matrix_size, features.subgroup_size) != (16, 32) or "layout" in hidden_features():
        return features
    if device not in _known:
        lanes, elements = np.ogrid[:32, :8]  # This is `known_place` of matrix_units.glsl.
        rows, columns = lanes // 4 + elements // 4 * 8, lanes % 4 * 2 + elements % 2 + elements // 2 % 2 * 8
        _known[device] = bool((element_places(device) == 16 * rows + columns).all())
    return replace(features, known_layout=_known[device])


def element_places(device: Device) -> np.ndarray:
    """For four kinds of matrix, the row-major place of each lane's eight elements, or -1 if it has another number."""
    features, interface = device.physical.features, _PROBE.interface
    named = {"SUBGROUP": features.subgroup_size, "MATRIX": features.matrix_size}
    numbered = {0: features.subgroup_size} | {interface.constants[name][0]: value for name, value in named.items()}
    variant = Variant(_PROBE.code, tuple((key, value.to_bytes(4, "little")) for key, value in numbered.items()))
    size = 4 * features.subgroup_size * 8 * 4
    with (
        closing(Buffer(device, size, Home.HOST)) as places,
        closing(Commands(device)) as commands,
        closing(Fence(device)) as fence,
    ):
        places.array[:] = 0
        push = interface.layout.pack(0, 0, 0, places.address)
        commands.dispatch(device.pipelines.prepare([variant])[variant], push, 1)
        commands.end()
        fence.submit(commands)
        fence.wait()
        return places.array[:size].view(np.int32).reshape(4, -1, 8) - 1
