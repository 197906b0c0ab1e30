"""`vkcore devices`."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from vkcore.cli.output import print_table, size_text
from vkcore.cli.parameters import Json
from vkcore.errors import VkcoreError

if TYPE_CHECKING:
    from vkcore.runtime.vulkan.physical import PhysicalDevice


def devices(as_json: Json = False) -> None:
    """List the Vulkan devices, with their features and memory."""
    from vkcore.runtime.vulkan import physical, vk

    found = physical.list_devices()
    if not found:
        raise VkcoreError(f"No Vulkan device was found. {vk.DRIVER_ADVICE}")
    try:
        default, refusal = physical.choose_device(None).index, ""
    except VkcoreError as error:
        default, refusal = None, str(error)
    entries = [_describe_device(device, device.index == default) for device in found]
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    for entry in entries:
        title = f"{entry['index']}: {entry['name']}" + (" (default)" if entry["default"] else "")
        print_table(title, ("property", "value"), _device_rows(entry))
    if refusal:
        print(refusal)
    elif all(device.kind == "software" for device in found):
        print("Only a software driver was found: it is right, but slow. For a GPU, install its vendor's driver.")


def _describe_device(device: PhysicalDevice, is_default: bool) -> dict[str, Any]:
    members = ("index", "name", "kind", "api_version", "driver", "memory_bytes", "missing")
    features = dataclasses.asdict(device.visible_features())
    del features["tuning"]  # These are vkcore's choices, not facts about the device.
    del features["known_layout"]  # Only running a shader would tell.
    return {name: getattr(device, name) for name in members} | {"default": is_default, "features": features}


def _device_rows(entry: dict[str, Any]) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("kind", entry["kind"]), ("Vulkan", entry["api_version"])]
    if entry["missing"]:
        return [*rows, ("unusable, for want of", ", ".join(entry["missing"]))]
    features = entry["features"]
    matrix = [side] * 3 if (side := features["matrix_size"]) else features["oblong_matrix"]
    return [
        *rows,
        ("driver", entry["driver"]),
        ("memory", size_text(entry["memory_bytes"])),
        ("subgroup size", features["subgroup_size"]),
        ("shared memory", size_text(features["shared_bytes"])),
        ("matrix units", f"{'x'.join(map(str, matrix))} float16" if matrix else "no"),
        ("int8 dot products", "yes" if features["integer_dot"] else "no"),
    ]
