"""What a command may ask about a device before it has a program to load."""


def device_memory(device: int | str | None = None) -> tuple[str, int]:
    """The name of the device that `load` would choose, and its bytes of memory."""
    from vkcore.runtime.vulkan.physical import choose_device  # Importing `vkcore.plugin` must not need a driver.

    chosen = choose_device(device)
    return chosen.name, chosen.memory_bytes
