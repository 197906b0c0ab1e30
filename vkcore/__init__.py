"""Run unmodified PyTorch models on a Vulkan GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vkcore.errors import VkcoreError

if TYPE_CHECKING:
    from vkcore.compiler import compile
    from vkcore.hookspecs import hookimpl
    from vkcore.program.program import Program
    from vkcore.runtime.devices import device_memory
    from vkcore.runtime.memory.device_tensor import DeviceTensor
    from vkcore.runtime.model import Model, load

__all__ = ["DeviceTensor", "Model", "Program", "VkcoreError", "compile", "device_memory", "hookimpl", "load"]

# Imported on first use, so that the command line starts fast.
_HOMES = {
    "DeviceTensor": "vkcore.runtime.memory.device_tensor",
    "Model": "vkcore.runtime.model",
    "Program": "vkcore.program.program",
    "compile": "vkcore.compiler",
    "device_memory": "vkcore.runtime.devices",
    "hookimpl": "vkcore.hookspecs",
    "load": "vkcore.runtime.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vkcore' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
