"""The one exception type that vkcore raises."""


class VkcoreError(Exception):
    """A refusal: a bad argument, file, plugin or device, an index out of range, or a failed assert."""


def first_line(error: BaseException) -> str:
    """A foreign exception as one line, for quoting inside a VkcoreError."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def out_of_memory(error: MemoryError) -> VkcoreError:
    return VkcoreError(f"The host is out of memory: {first_line(error)}. Use a smaller model or smaller inputs.")
