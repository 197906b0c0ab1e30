"""Dicts to FlatBuffers and back, as schema.fbs describes them.

Python's FlatBuffers has no verifier, so the reader checks every offset and bounds its own work.
"""

import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

MAX_DEPTH = 80  # a level of nested arguments takes two: a table and its vector

_SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in {"bool": "?", "ubyte": "B", "uint": "I", "long": "q", "ulong": "Q", "double": "d"}.items()
}
_BUILDER_NAMES = dict(zip(_SCALARS, ("Bool", "Uint8", "Uint32", "Int64", "Uint64", "Float64"), strict=True))
_UINT, _INT, _USHORT = _SCALARS["uint"], struct.Struct("<i"), struct.Struct("<H")


@cache
def _tables() -> dict[str, list[tuple[str, str]]]:
    """Each table's fields as (name, type), with enums replaced by their integer types."""
    text = re.sub(r"//.*", "", Path(__file__).with_name("schema.fbs").read_text("utf-8"))
    enums = dict(re.findall(r"enum (\w+) : (\w+)", text))
    return {
        table: [(name, enums.get(kind, kind)) for name, kind in re.findall(r"(\w+): ([\w\[\]]+);", body)]
        for table, body in re.findall(r"table (\w+) \{(.*?)\}", text, re.DOTALL)
    }


def encode(root: dict[str, Any]) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()

    def prepend(kind: str, item: Any) -> None:
        getattr(builder, f"Prepend{_BUILDER_NAMES.get(kind, 'UOffsetTRelative')}")(item)

    def write(kind: str, content: Any) -> Any:
        if kind in _SCALARS:
            return content
        if kind == "string":
            return builder.CreateSharedString(content)
        if kind[0] == "[":
            items = [write(kind[1:-1], item) for item in content]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                prepend(kind[1:-1], item)
            return builder.EndVector()
        fields = _tables()[kind]
        present = [
            (slot, field_kind, write(field_kind, content[name]))
            for slot, (name, field_kind) in enumerate(fields)
            if content.get(name) or (field_kind == "double" and name in content)  # -0.0 is not the default
        ]
        builder.StartObject(len(fields))
        for slot, field_kind, item in present:
            prepend(field_kind, item)
            builder.Slot(slot)
        return builder.EndObject()

    builder.Finish(write("Program", root))
    return bytes(builder.Output())


def decode(buffer: bytes) -> dict[str, Any]:
    """The root table, with defaults for absent fields. Raises ValueError for a malformed buffer."""
    reader = _Reader(buffer)
    try:
        return reader.follow("Program", 0, 0)
    except struct.error:
        raise ValueError("an offset points outside the graph") from None


class _Reader:
    def __init__(self, buffer: bytes) -> None:
        self.buffer = buffer
        # Offsets may share their target, which would let a small buffer unfold into a huge one.
        self.budget = len(buffer)
        self.strings: dict[int, str] = {}
        self.layouts: dict[tuple[str, int], list[tuple[str, str, int]]] = {}  # the fields present, by vtable

    def spend(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise ValueError("it holds more items than its size allows")

    def follow(self, kind: str, at: int, depth: int) -> Any:
        if kind in _SCALARS:
            return _SCALARS[kind].unpack_from(self.buffer, at)[0]
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        at += _UINT.unpack_from(self.buffer, at)[0]
        if kind == "string":
            return self.strings[at] if at in self.strings else self.string(at)
        if kind[0] == "[":
            count = _UINT.unpack_from(self.buffer, at)[0]
            self.spend(4 * count)
            return [self.follow(kind[1:-1], at + 4 + 4 * index, depth + 1) for index in range(count)]
        return self.table(kind, at, depth)

    def string(self, at: int) -> str:
        length = _UINT.unpack_from(self.buffer, at)[0]
        self.spend(length)
        self.strings[at] = struct.unpack_from(f"{length}s", self.buffer, at + 4)[0].decode()
        return self.strings[at]

    def table(self, kind: str, at: int, depth: int) -> dict[str, Any]:
        self.spend(4)
        key = kind, at - _INT.unpack_from(self.buffer, at)[0]
        if key not in self.layouts:
            self.layouts[key] = self.layout(*key)
        content = _defaults(kind).copy()
        for name, field_kind, offset in self.layouts[key]:
            content[name] = self.follow(field_kind, at + offset, depth + 1)
        return content

    def layout(self, kind: str, vtable: int) -> list[tuple[str, str, int]]:
        if vtable < 0:
            raise ValueError("an offset points outside the graph")
        fields = _tables()[kind]
        count = max(0, min(len(fields), _USHORT.unpack_from(self.buffer, vtable)[0] // 2 - 2))
        offsets = struct.unpack_from(f"<{count}H", self.buffer, vtable + 4)
        return [(*field, offset) for field, offset in zip(fields, offsets, strict=False) if offset]


@cache
def _defaults(table: str) -> dict[str, Any]:
    return {name: _default(kind) for name, kind in _tables()[table]}


def _default(kind: str) -> Any:
    return (
        ()
        if kind[0] == "["
        else {"string": "", "double": 0.0, "bool": False}.get(kind, 0 if kind in _SCALARS else None)
    )
