"""A file's keys and values, read with their types checked."""

from __future__ import annotations

import math
from typing import Any, NoReturn

from vkcore import VkcoreError

CURE = "Download or convert the file again."
_REQUIRED: Any = object()
_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
_MAX_SIZE = 1 << 24


class Metadata:
    """It remembers which keys were asked for, so that a setting that nobody read can be refused.

    `{arch}` in a key stands for the file's architecture, as in `gguf.Keys`.
    """

    def __init__(self, values: dict[str, Any], name: str) -> None:
        self.name, self._values = name, values
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self._values

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.raw(key)
        if value is None:
            return self._default(key, default)
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            self.refuse(key, f"it must be {_KINDS[kind]}")
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key, int, default)
        if key in self and not 0 < value <= _MAX_SIZE:
            self.refuse(key, f"it must be from 1 to {_MAX_SIZE}")
        return value

    def positive(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key, float, default)
        if key in self and value <= 0:
            self.refuse(key, "it must be above 0")
        return value

    def array(self, key: str, kinds: tuple[type, ...], length: int | None = None, default: Any = _REQUIRED) -> Any:
        values = self.raw(key)
        if values is None:
            return self._default(key, default)
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            self.refuse(key, f"it must be a list, each item {_KINDS[kinds[0]]}")
        if length not in (None, len(values)):
            self.refuse(key, f"it must have {length} items, not {len(values)}")
        return values

    def raw(self, key: str) -> Any:
        self._asked.add(self._full(key))
        return self._values.get(self._full(key))

    def expect(self, key: str, value: Any) -> None:
        """Refuses the key unless it is absent or has this value."""
        if self.raw(key) not in (None, value):
            self.refuse(key, f"only {value} is supported")

    def refuse_unread(self, prefix: str) -> None:
        for key in self._values:
            if key.startswith(self._full(prefix)) and key not in self._asked:
                self.refuse(key, "it may change the model's results, and is not supported")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise VkcoreError(
            f"{self.name} sets {self._full(key)!r:.100} to {self.raw(key)!r:.60}, but {reason}. "
            "Give another file, or the model's checkpoint for Transformers."
        )

    def _default(self, key: str, default: Any) -> Any:
        if default is _REQUIRED:
            raise VkcoreError(f"{self.name} lacks the key {self._full(key)}. {CURE}")
        return default

    def _full(self, key: str) -> str:
        return key.replace("{arch}", str(self._values.get("general.architecture")))
