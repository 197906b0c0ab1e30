"""What a bug report must say of the software and the device."""

import dataclasses
import os
import platform
from contextlib import closing
from typing import Any

import importlib_metadata

from vkcore.registry import selection
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.selfcheck.running import probe_layout
from vkcore.selfcheck.worker import Worker

_VARIABLES = ("VKCORE_HIDE_FEATURES", "VKCORE_DISABLE", "VKCORE_CHECK")


def describe_system(device: PhysicalDevice) -> dict[str, Any]:
    features = dataclasses.asdict(device.visible_features())
    del features["tuning"]  # These are vkcore's choices, not facts about the device.
    if features["matrix_size"]:
        with closing(Worker()) as worker:
            features["known_layout"] = worker.run(probe_layout, device.index).get("known_layout")
    return {
        "vkcore": importlib_metadata.version("vkcore"),
        "plugins": {name: plugin.version for name, plugin in selection.available().items()},
        "python": platform.python_version(),
        "numpy": importlib_metadata.version("numpy"),
        "os": platform.platform(),
        "device": {name: getattr(device, name) for name in ("name", "kind", "memory_bytes", "api_version", "driver")},
        "features": features,
        "environment": {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)},
    }
