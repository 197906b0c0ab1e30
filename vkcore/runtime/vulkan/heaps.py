"""Which of a device's memory types a buffer should have."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from vkcore.runtime.vulkan.vk import lib

LOCAL, CACHED = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
VISIBLE, COHERENT = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT, lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
MemoryTypes = Sequence[tuple[int, int]]  # the property flags and the heap of each


class Home(Enum):
    """Where a buffer's memory is: the property flags that it must have, and those that it should have."""

    DEVICE = 0, LOCAL
    HOST = VISIBLE | COHERENT, CACHED  # the host reads and writes it, and the device reaches it over the bus
    UPLOAD = VISIBLE | COHERENT, LOCAL  # the host only writes it, so it should lie in the device's own memory
    # The host only reads it, after `Buffer.refresh`. Reading uncached memory is many times slower, and on some GPUs
    # that share the host's memory, the cached kind is not coherent.
    DOWNLOAD = VISIBLE, CACHED


def ranked_types(types: MemoryTypes, home: Home, shares_memory: bool) -> list[int]:
    """The types that suit `home`, best first. A later one is for when the heaps of the earlier ones are full."""
    required, liked = home.value
    plain = LOCAL | VISIBLE | COHERENT | CACHED  # any other flag marks memory that needs a feature, or is for images
    usable = [n for n, (flags, _) in enumerate(types) if flags & required == required and not flags & ~plain]
    if home is Home.DEVICE and not shares_memory:  # A card that worked on the host's memory would crawl.
        usable = [n for n in usable if types[n][0] & LOCAL] or usable
    return sorted(usable, key=lambda n: (not types[n][0] & liked, bool(required) and not types[n][0] & COHERENT))


def tensor_heaps(types: MemoryTypes, heap_sizes: Sequence[int], shares_memory: bool) -> tuple[int, ...]:
    """The heaps in which tensors may lie. Of a card's own, the small one that the host can reach is left out."""
    heaps = tuple(dict.fromkeys(types[n][1] for n in ranked_types(types, Home.DEVICE, shares_memory)))
    return heaps if shares_memory or not heaps else (max(heaps, key=heap_sizes.__getitem__),)
