"""Finds the Vulkan loader, and says how to install one."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from vkcore.errors import VkcoreError


def driver_advice(platform: str = sys.platform) -> str:
    if platform == "darwin":
        return "Install MoltenVK and the loader: brew install molten-vk vulkan-loader."
    if platform == "win32":
        return "Install the current graphics driver from AMD, Intel or NVIDIA, which brings Vulkan."
    return (
        "Install your GPU vendor's driver, or for a software one on Debian and Ubuntu: "
        "apt-get install libvulkan1 mesa-vulkan-drivers."
    )


def loader_names(platform: str = sys.platform) -> list[str]:
    if platform == "win32":
        return ["vulkan-1.dll"]
    if platform != "darwin":
        return ["libvulkan.so.1"]
    # macOS searches neither Homebrew's folders nor the Vulkan SDK's for a bare name.
    prefixes = [*map(os.environ.get, ("VULKAN_SDK", "HOMEBREW_PREFIX")), "/opt/homebrew", "/usr/local"]
    return ["libvulkan.1.dylib", *(f"{prefix}/lib/libvulkan.1.dylib" for prefix in prefixes if prefix)]


def open_loader() -> tuple[Any, Any]:
    """The `ffi` of the `vulkan` package, and the loader opened with it.

    Importing that package would open the loader by its bare name, so only its declarations are read.
    """
    package = importlib.util.find_spec("vulkan")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location("_vulkancache", Path(package.origin).with_name("_vulkancache.py"))
    assert spec and spec.loader
    spec.loader.exec_module(declarations := importlib.util.module_from_spec(spec))
    failure = None
    for name in loader_names():
        try:
            return declarations.ffi, declarations.ffi.dlopen(name)
        except OSError as error:
            failure = error
    raise VkcoreError(f"No Vulkan loader was found. {driver_advice()}") from failure
