"""Turning the failures of other libraries into one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from vkcore import VkcoreError


@contextmanager
def failing_as(what: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (VkcoreError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
        raise VkcoreError(f"{what}: {cause}. {cure}") from error
