"""A thin layer over the binding's raw calls: it keeps nested structures alive and checks every VkResult."""

import re
import weakref
from functools import cache
from itertools import pairwise, starmap
from typing import Any

from vkcore.errors import VkcoreError
from vkcore.runtime.vulkan.binding import driver_advice, open_loader

DRIVER_ADVICE = driver_advice()
ffi, lib = open_loader()
NULL = ffi.NULL
_RESULTS = ffi.typeof("VkResult").elements
_referenced: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class VulkanError(VkcoreError):
    def __init__(self, call: str, result: int) -> None:
        self.call, self.result = call, result
        advice = {
            lib.VK_ERROR_DEVICE_LOST: "The device was lost: close its models and load them again.",
            lib.VK_ERROR_OUT_OF_DEVICE_MEMORY: "The device is out of memory: close other models or programs.",
            lib.VK_ERROR_OUT_OF_HOST_MEMORY: "The host is out of memory.",
            lib.VK_ERROR_INCOMPATIBLE_DRIVER: f"No Vulkan driver was found. {DRIVER_ADVICE}",
            lib.VK_ERROR_INITIALIZATION_FAILED: f"No Vulkan driver could start. {DRIVER_ADVICE}",
        }.get(result, "Updating the GPU driver may help.")
        super().__init__(f"{advice} ({call}: {_RESULTS.get(result, result)})")

    def __reduce__(self) -> tuple[Any, ...]:
        return VulkanError, (self.call, self.result)


def call(name: str, *args: Any) -> int:
    """Call a function that returns a VkResult. Errors raise; other results, such as VK_TIMEOUT, are returned."""
    result = getattr(lib, name)(*args)
    if result < 0:
        raise VulkanError(name, result)
    return result


def call_noting(results: list[int], name: str, *args: Any) -> None:
    """Like `call`, and appends the VkResult to `results` with no bytecode in between for Ctrl-C to interrupt."""
    results.extend(starmap(getattr(lib, name), [args]))
    if results[-1] < 0:
        raise VulkanError(name, results[-1])


def create(name: str, handle_type: str, *args: Any) -> Any:
    """Call a function whose last two parameters are the allocator and the new handle."""
    handle = ffi.new(f"{handle_type}*")
    call(name, *args, NULL, handle)
    return handle[0]


def listed(function: Any, item_type: str, *args: Any) -> Any:
    """The array of a two-call enumeration. `function` is a name, or a pointer to an extension's function."""
    name, target = (function, getattr(lib, function)) if isinstance(function, str) else (item_type, function)
    count = ffi.new("uint32_t*")
    items = NULL
    for _ in range(2):
        result = target(*args, count, items)
        if result is not None and result < 0:
            raise VulkanError(name, result)
        if items == NULL:
            kind = _structure_type(item_type)
            items = ffi.new(f"{item_type}[]", count[0] if kind is None else [{"sType": kind}] * count[0])
    return items


@cache
def _structure_type(name: str) -> int | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=\d)(?=\w)|(?<=[A-Z])(?=[A-Z][a-z])", "_", name[2:])
    return getattr(lib, f"VK_STRUCTURE_TYPE_{words.upper()}", None)


def struct(name: str, **fields: Any) -> Any:
    """A pointer to a new structure, with its sType set. It keeps what its fields point to alive."""
    pointer = ffi.new(f"{name}*")
    if (kind := _structure_type(name)) is not None:
        pointer.sType = kind
    for field, value in fields.items():
        setattr(pointer, field, value)
    _referenced[pointer] = list(fields.values())
    return pointer


def chained(*structs: Any) -> Any:
    """Link structures through pNext, and return the first."""
    for first, second in pairwise(structs):
        first.pNext = second
    _referenced[structs[0]] += structs[1:]
    return structs[0]


def text(chars: Any) -> str:
    return ffi.string(chars).decode(errors="replace")
