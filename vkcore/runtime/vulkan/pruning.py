"""Drops from a shader the calls that a pipeline's constants rule out, and the functions that nothing calls then.

Drivers translate and inline every function before they fold constants, so the unused steps of a formula would take
most of their compile time. This relies on the order in which glslc writes blocks: an `if`'s first branch, then its
second, and then the block where they meet.
"""

import operator
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

# Opcodes, as the SPIR-V specification numbers them.
_UNDEF, _NAME, _ENTRY_POINT, _TYPE_VOID, _TRUE, _FALSE, _CONSTANT = 1, 5, 15, 19, 41, 42, 43
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_OP, _FUNCTION, _FUNCTION_END, _CALL = 48, 49, 50, 52, 54, 56, 57
_VARIABLE, _DECORATE, _SELECTION_MERGE, _LABEL, _BRANCH_IF = 59, 71, 247, 248, 250
_SPEC_ID = 1  # the decoration that numbers a specialization constant
# The operations on constants whose results need no wrapping to 32 bits.
_OPERATIONS: dict[int, Any] = {
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    199: operator.and_,
}
Span = tuple[int, int]  # the first byte of some instructions, and the byte after them


class _Call(NamedTuple):
    span: Span
    callee: int
    stand_in: bytes  # defines the call's result as undefined, if it has one
    conditions: tuple[tuple[int, bool], ...]  # the constants that it depends on, with the value that each must have


@dataclass
class _Function:
    spans: list[Span] = field(default_factory=list)  # its body, and the names and decorations of what it defines
    calls: list[_Call] = field(default_factory=list)


@dataclass
class _Module:
    entry: int = 0
    values: dict[int, Any] = field(default_factory=dict)  # of the constants, with the defaults of those to be set
    spec_ids: dict[int, int] = field(default_factory=dict)
    operations: list[tuple[int, Any, list[int]]] = field(default_factory=list)  # result, function and operands
    functions: dict[int, _Function] = field(default_factory=dict)


def prune(code: bytes, constants: Iterable[tuple[int, bytes]]) -> bytes:
    module = _read(code)
    known = module.values.copy()
    for number, value in constants:
        if (name := module.spec_ids.get(number)) in known:
            known[name] = int.from_bytes(value, "little")
    for name, function, operands in module.operations:
        known[name] = function(*[known[operand] for operand in operands])
    edits: list[tuple[Span, bytes]] = []
    reached = [module.entry]
    for name in reached:
        for call in module.functions[name].calls:
            if any(bool(known[condition]) != wanted for condition, wanted in call.conditions):
                edits.append((call.span, call.stand_in))
            elif call.callee not in reached:
                reached.append(call.callee)
    edits += [(span, b"") for name in module.functions.keys() - reached for span in module.functions[name].spans]
    pieces, done = [], 0
    for (start, end), replacement in sorted(edits):
        pieces += [code[done:start], replacement]
        done = end
    return b"".join([*pieces, code[done:]])


def _instructions(code: bytes) -> Iterator[tuple[Span, int, list[int]]]:
    words, at = memoryview(code).cast("I").tolist(), 5
    while at < len(words):
        end = at + max(words[at] >> 16, 1)
        yield (4 * at, 4 * end), words[at] & 0xFFFF, words[at + 1 : end]
        at = end


@cache
def _read(code: bytes) -> _Module:
    module, instructions = _Module(), _instructions(code)
    notes: dict[int, list[Span]] = {}  # the names and decorations of each id that a function may define
    computed: set[int] = set()  # the constants whose values `prune` can work out
    void = 0
    for span, opcode, operands in instructions:
        if opcode == _FUNCTION:
            module.functions[operands[1]] = function = _Function(notes.pop(operands[1], []))
            end = _read_body(instructions, function, notes, computed, void)
            function.spans.append((span[0], end))
        elif opcode in (_NAME, _DECORATE):
            notes.setdefault(operands[0], []).append(span)
            if opcode == _DECORATE and operands[1] == _SPEC_ID:
                module.spec_ids[operands[2]] = operands[0]
        elif opcode == _ENTRY_POINT:
            module.entry = operands[1]
        elif opcode == _TYPE_VOID:
            void = operands[0]
        elif _TYPE_VOID < opcode < _TRUE and operands:  # another type, whose id comes first
            notes.pop(operands[0], None)
        elif _TRUE <= opcode <= _VARIABLE:  # a constant or a global variable, whose id follows its type
            notes.pop(name := operands[1], None)
            if opcode in (_TRUE, _FALSE, _SPEC_TRUE, _SPEC_FALSE):
                module.values[name] = opcode in (_TRUE, _SPEC_TRUE)
            elif opcode in (_CONSTANT, _SPEC_CONSTANT) and len(operands) == 3:
                module.values[name] = operands[2]
            elif opcode == _SPEC_OP and operands[2] in _OPERATIONS and computed.issuperset(operands[3:]):
                module.operations.append((name, _OPERATIONS[operands[2]], operands[3:]))
            else:
                continue
            computed.add(name)
    return module


def _read_body(
    instructions: Iterator[tuple[Span, int, list[int]]],
    function: _Function,
    notes: dict[int, list[Span]],
    computed: set[int],
    void: int,
) -> int:
    """Take one function's instructions, and return the byte after its end."""
    branches: list[
        list[Any]
    ] = []  # each `if` on a constant that is open: condition, side, second label and merge label
    merge = previous = 0
    for span, opcode, operands in instructions:
        if opcode == _FUNCTION_END:
            return span[1]
        if opcode == _SELECTION_MERGE:
            merge = operands[0]
        elif opcode == _BRANCH_IF and previous == _SELECTION_MERGE and operands[0] in computed:
            branches.append([operands[0], True, operands[2], merge])
        elif opcode == _LABEL and branches and operands[0] == branches[-1][3]:
            branches.pop()
        elif opcode == _LABEL and branches and operands[0] == branches[-1][2]:
            branches[-1][1] = False
        elif opcode == _CALL:
            stand_in = b"" if operands[0] == void else struct.pack("<3I", 3 << 16 | _UNDEF, *operands[:2])
            conditions = tuple((condition, side) for condition, side, _, _ in branches)
            function.calls.append(_Call(span, operands[2], stand_in, conditions))
        # An id that has a name or a decoration is defined as an instruction's second operand, before any other use.
        if len(operands) > 1 and operands[1] in notes and opcode != _SELECTION_MERGE:
            function.spans += notes.pop(operands[1])
        previous = opcode
    raise ValueError("a function of the SPIR-V has no end")
