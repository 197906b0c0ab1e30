"""The plugin's errors, and a way to turn the failure of another library into one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from vkcore import VkcoreError

CHECK_FILES = "Check that the model's files are whole."


class ContextFull(VkcoreError):
    """The KV cache has no room for another token."""


class ContextTooLong(VkcoreError):
    """The model cannot be compiled with the context that was asked for, but it can with one of `limit` tokens."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


def cause_of(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


@contextmanager
def failing_as(what: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (VkcoreError, MemoryError):
        raise
    except Exception as error:
        raise VkcoreError(f"{what}: {cause_of(error)}. {cure}") from error
