"""The two ways in which a checkpoint is refused."""

from collections.abc import Collection
from typing import Any

from vkcore import VkcoreError


def damaged(what: str, fault: str) -> VkcoreError:
    return VkcoreError(f"The checkpoint is damaged: {what} {fault}. Download it again.")


def unsupported(what: str) -> VkcoreError:
    return VkcoreError(
        f"Checkpoints with {what} are not supported. "
        "Choose another quantization of this model, or give the unquantized one with --quantize int4."
    )


def require(method: str, settings: dict[str, Any], key: str, allowed: Collection[Any]) -> None:
    """Refuses a setting that is given and is none of `allowed`."""
    value = settings.get(key)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise unsupported(f"{method}'s {key}={value!r:.60}")
