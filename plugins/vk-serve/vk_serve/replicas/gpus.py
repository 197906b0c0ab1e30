"""Which Vulkan devices of this machine the replicas use. Ray's GPU number N is the Nth of them."""

import json
import subprocess
import sys

from vkcore import VkcoreError, device_memory


def choose(count: int, named: list[str] | None) -> list[str]:
    """At least `count` devices: those that the user named, or else all that are like the default one."""
    for device in named or [None]:  # type: ignore[list-item]
        device_memory(device)  # refuses one that is missing or unusable
    devices = named or _like_the_default()
    if len(devices) < count:
        have = f"--device names {len(devices)}" if named else f"this machine has {len(devices)}"
        cure = "List one for each replica in --device, as in 0,1. A device may be named twice."
        raise VkcoreError(f"{count} GPUs are needed, and {have}. {cure}")
    return devices


def _like_the_default() -> list[str]:
    """Leaves out an integrated GPU beside discrete ones, and a second driver for the same GPU."""
    command = [sys.executable, "-c", "from vkcore.cli import main; main()", "devices", "--json"]
    devices = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    default = next(device for device in devices if device["default"])
    alike = [each for each in devices if all(each[key] == default[key] for key in ("kind", "driver", "missing"))]
    return [str(device["index"]) for device in alike]
