"""`vkcore plugins` and `vkcore devices`."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from vkcore.cli import extensions
from vkcore.cli.output import print_table, printable, size_text
from vkcore.cli.parameters import Json
from vkcore.errors import VkcoreError

if TYPE_CHECKING:
    from vkcore.registry.discovery import Plugin
    from vkcore.runtime.vulkan.physical import PhysicalDevice

_NAMES_SHOWN = 4


def plugins(as_json: Json = False) -> None:
    """List the plugins, their state, and what each adds."""
    from vkcore.registry import selection
    from vkcore.registry.discovery import Plugin, normalize

    found = {name: _describe_plugin(plugin) for name, plugin in selection.available().items()}
    for extension in extensions.installed().values():
        for owner in extension.loaders:
            if normalize(owner) not in found:
                import importlib_metadata

                hookless = Plugin(normalize(owner), importlib_metadata.version(owner), [object])
                found[hookless.name] = _describe_plugin(hookless)
            entry = found[normalize(owner)]
            entry["adds"]["commands"].append(extension.name)
            if extension.problem and entry["state"] == "ok":
                entry["problem"] = f"its command {extension.name} is broken: {extension.problem}"
                entry["cure"] = f"Reinstall or uninstall {owner}."
    entries = [found[name] for name in sorted(found)]
    if as_json:
        print(json.dumps(entries, indent=2))
    elif not entries:
        print("No plugin is installed, so every op runs in PyTorch.")
    else:
        rows = [(entry["name"], entry["version"], entry["state"], _summary(entry["adds"])) for entry in entries]
        print_table("Plugins", ("name", "version", "state", "adds"), rows)
        for entry in entries:
            if entry["problem"]:
                print(printable(f"{entry['name']}: {entry['problem']}. {entry['cure']}"))


def _describe_plugin(plugin: Plugin) -> dict[str, Any]:
    from vkcore.registry import selection
    from vkcore.registry.discovery import Contents, normalize
    from vkcore.registry.records import Decomposition, Ephemeral, HostOp, OpImpl, Pass, Pattern

    is_disabled = plugin.name in map(normalize, selection.disabled_by_environment())
    contents = Contents("disabled") if is_disabled else plugin.contents

    def names(kinds: Any, member: str) -> list[Any]:
        return [getattr(record, member) for record in contents.records if isinstance(record, kinds)]

    adds = {
        "ops": names(OpImpl | HostOp, "op"),
        "patterns": names(Pattern, "name"),
        "passes": names(Pass, "name"),
        "decompositions": names(Decomposition, "op"),
        "ephemeral ops": names(Ephemeral, "op"),
        "options": [option for options in names(Pass, "options") for option in options],
        "commands": [],
    }
    features = {f"{plugin.name}:{name}" for name in names(OpImpl | HostOp | Pattern | Pass, "name") if name}
    return {
        "name": plugin.name,
        "version": plugin.version,
        "state": contents.state,
        "problem": contents.problem,
        "cure": f"Uninstall it, or set VKCORE_DISABLE={plugin.name}." if contents.problem else "",
        "adds": {kind: sorted(set(items)) for kind, items in adds.items()},
        "features": sorted(features),
    }


def _summary(adds: dict[str, list[str]]) -> str:
    return "\n".join(
        f"{kind}: {', '.join(items)}" if len(items) <= _NAMES_SHOWN else f"{len(items)} {kind}"
        for kind, items in adds.items()
        if items
    )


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
    return {name: getattr(device, name) for name in members} | {
        "default": is_default,
        "features": dataclasses.asdict(device.visible_features()),
    }


def _device_rows(entry: dict[str, Any]) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("kind", entry["kind"]), ("Vulkan", entry["api_version"])]
    if entry["missing"]:
        return [*rows, ("unusable, for want of", ", ".join(entry["missing"]))]
    features = entry["features"]
    side = features["matrix_size"]
    return [
        *rows,
        ("driver", entry["driver"]),
        ("memory", size_text(entry["memory_bytes"])),
        ("subgroup size", features["subgroup_size"]),
        ("shared memory", size_text(features["shared_bytes"])),
        ("matrix units", f"{side}x{side} float16" if side else "no"),
        ("int8 dot products", "yes" if features["integer_dot"] else "no"),
    ]
