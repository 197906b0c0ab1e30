"""What a program may ask about a device before it has anything to load."""

from vkcore.runtime.vulkan.physical import choose_device


def device_memory(device: int | str | None = None) -> tuple[str, int]:
    """The name of the device that `load` would choose, and its bytes of memory."""
    chosen = choose_device(device)
    return chosen.name, chosen.memory_bytes
