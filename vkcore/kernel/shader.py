"""A compiled shader, and the names of its parameters and constants, read from its SPIR-V."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from vkcore.errors import VkcoreError
from vkcore.kernel.abi import ABI_VERSION, HEADER, HEADER_FORMAT

MAX_PUSH_BYTES = 128  # all that Vulkan guarantees
_PACKAGE = Path(__file__).resolve().parent.parent
# The core's shaders and includes are inside the package in a wheel, and beside it in a checkout.
LIBRARY = _PACKAGE / "shaders" if (_PACKAGE / "shaders/vkcore.glsl").is_file() else _PACKAGE.parent / "shaders"

_NAME, _MEMBER_NAME, _TYPE_BOOL, _TYPE_INT, _TYPE_FLOAT, _TYPE_STRUCT, _TYPE_POINTER = 5, 6, 20, 21, 22, 30, 32
_SPEC_CONSTANTS, _FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = (48, 49, 50), 54, 59, 71, 72
_SPEC_ID, _OFFSET, _PUSH_CONSTANT = 1, 35, 9
_CAPABILITY, _SUBGROUP_CAPABILITIES = 17, (*range(61, 69), 6022)  # GroupNonUniform and its kin; CooperativeMatrixKHR
_NUMBER = "VK_SLOT_"  # starts the name of the constant that VK_NUMBER declares


@dataclass(frozen=True)
class Interface:
    abi: int  # the version of kernel/abi.py that the shader was built against
    header: tuple[str, ...]  # its first push constants, which the runtime sets
    params: tuple[str, ...]  # the other push constants, in order
    layout: struct.Struct  # of all the push constants
    constants: dict[str, tuple[int, struct.Struct]]  # the id and type of each specialization constant, by name

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.params)

    @cached_property
    def has_matrices(self) -> bool:
        """Whether it includes matrix_units.glsl."""
        return "MATRIX" in self.constants

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """The floats that it declares with VK_NUMBER."""
        return tuple(name.removeprefix(_NUMBER) for name in self.constants if name.startswith(_NUMBER))

    @cached_property
    def floats(self) -> tuple[str, ...]:
        """The names of the push constants and specialization constants that are floats."""
        codes = self.layout.format[1:].replace("x", "")[len(self.header) :]
        params = [name for name, code in zip(self.params, codes, strict=True) if code == "f"]
        return (*params, *(name for name, (_, kind) in self.constants.items() if kind.format == "<f"))

    @cached_property
    def settable(self) -> frozenset[str]:
        """The names that a dispatch may give in `constants`."""
        return frozenset((*self.constants, *self.numbers))

    @cached_property
    def type_constants(self) -> dict[str, str]:
        """The constant that takes the dtype of each tensor, by the tensor's name."""
        return {name: constant for name in self.params if (constant := f"{name.upper()}_TYPE") in self.constants}


class Shader:
    """`Shader(__file__, "scale")` is `shaders/scale.comp` beside that Python file, as compiled to `scale.spv`."""

    def __init__(self, module_file: str | Path, name: str) -> None:
        self.name = name
        self.path = Path(module_file).parent / "shaders" / f"{name}.spv"

    @cached_property
    def code(self) -> bytes:
        try:
            code = self.path.read_bytes()
        except OSError as error:
            raise VkcoreError(f"Cannot read {self.path}: {error.strerror}. Run `vkcore build-shaders`.") from error
        if len(code) % 4 or code[:4] != b"\x03\x02\x23\x07":
            raise VkcoreError(f"{self.path} is not SPIR-V. Run `vkcore build-shaders`.")
        return code

    @cached_property
    def interface(self) -> Interface:
        interface = _reflect(self.code)
        if not 1 <= interface.abi <= ABI_VERSION:
            raise VkcoreError(
                f"{self.path} was built for shader ABI {interface.abi}, and this vkcore offers 1 to {ABI_VERSION}. "
                "Upgrade vkcore, or run `vkcore build-shaders`."
            )
        if interface.header != HEADER or not interface.layout.format.startswith(HEADER_FORMAT):
            raise VkcoreError(f"The push constants of {self.path} must start with VK_HEADER. Add it, and rebuild.")
        if interface.layout.size > MAX_PUSH_BYTES:
            raise VkcoreError(f"Shader {self.name} has over {MAX_PUSH_BYTES} bytes of parameters. Pass some as a list.")
        return interface


def declarations(code: bytes) -> Iterator[tuple[int, int, list[int]]]:
    """(byte offset, opcode, operands) of each instruction ahead of the first function."""
    words, at = memoryview(code).cast("I"), 5
    while at < len(words) and words[at] & 0xFFFF != _FUNCTION and words[at] >> 16:
        yield at * 4, words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)].tolist()
        at += words[at] >> 16


def uses_subgroups(code: bytes) -> bool:
    """Whether the SPIR-V has a subgroup operation or a matrix, or asks for a thread's place in its subgroup."""
    capabilities = takewhile(lambda item: item[1] == _CAPABILITY, declarations(code))
    return any(operands[0] in _SUBGROUP_CAPABILITIES for _, _, operands in capabilities)


def text_of(words: list[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


def _reflect(code: bytes) -> Interface:
    names: dict[object, str] = {}
    codes: dict[int, str] = {}
    parts: dict[int, list[int]] = {}
    offsets: dict[tuple[int, int], int] = {}
    spec_ids: dict[int, int] = {}
    constants: dict[str, tuple[int, struct.Struct]] = {}
    block, abi = 0, 1
    for _, opcode, operands in declarations(code):
        if opcode == _NAME:
            names[operands[0]] = text_of(operands[1:])
        elif opcode == _MEMBER_NAME:
            names[operands[0], operands[1]] = text_of(operands[2:])
        elif opcode == _DECORATE and operands[1] == _SPEC_ID:
            spec_ids[operands[0]] = operands[2]
        elif opcode == _MEMBER_DECORATE and operands[2] == _OFFSET:
            offsets[operands[0], operands[1]] = operands[3]
        elif opcode == _TYPE_BOOL:
            codes[operands[0]] = "I"
        elif opcode == _TYPE_INT and operands[1] >= 32:
            codes[operands[0]] = {32: "Ii", 64: "Qq"}[operands[1]][operands[2]]
        elif opcode == _TYPE_FLOAT and operands[1] == 32:
            codes[operands[0]] = "f"
        elif opcode in (_TYPE_STRUCT, _TYPE_POINTER):
            parts[operands[0]] = operands[1:]
        elif opcode in _SPEC_CONSTANTS and operands[1] in spec_ids and operands[1] in names:
            constants[names[operands[1]]] = spec_ids[operands[1]], struct.Struct(f"<{codes[operands[0]]}")
            abi = operands[2] if names[operands[1]] == "VK_ABI" else abi
        elif opcode == _VARIABLE and operands[2] == _PUSH_CONSTANT:
            block = parts[operands[0]][1]
    layout = "<"
    for member, kind in enumerate(parts.get(block, ())):
        if kind not in codes:
            raise VkcoreError(f"Shader parameter {names[block, member]} must be a 32- or 64-bit integer, or a float.")
        layout += "x" * (offsets[block, member] - struct.calcsize(layout)) + codes[kind]
    params = tuple(names[block, member] for member in range(len(parts.get(block, ()))))
    return Interface(abi, params[: len(HEADER)], params[len(HEADER) :], struct.Struct(layout), constants)
