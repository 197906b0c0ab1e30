"""Drops the function calls that a pipeline's constants make unreachable.

Drivers inline every call before they fold constants, so unused formula steps would take most of their compile time.
"""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

_UNDEF, _TYPE_VOID, _TRUE, _FALSE, _CONSTANT = 1, 19, 41, 42, 43
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_OP = 48, 49, 50, 52
_CALL, _DECORATE, _SELECTION_MERGE, _LABEL, _BRANCH_IF, _SPEC_ID = 57, 71, 247, 248, 250, 1
# By SPIR-V opcode, the operations on constants whose results need no wrapping to 32 bits.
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
_WANTED = {_TYPE_VOID, _TRUE, _FALSE, _CONSTANT, _SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_OP}
_WANTED |= {_CALL, _DECORATE, _SELECTION_MERGE, _LABEL, _BRANCH_IF}


@cache
def _instructions(code: bytes) -> list[tuple[int, int, list[int]]]:
    words, at, found = np.frombuffer(code, np.uint32).tolist(), 5, []
    while at < len(words):
        length, opcode = max(words[at] >> 16, 1), words[at] & 0xFFFF
        if opcode in _WANTED:
            found.append((at, opcode, words[at + 1 : at + length]))
        at += length
    return found


def prune(code: bytes, constants: Iterable[tuple[int, bytes]]) -> bytes:
    """The SPIR-V without those calls. This relies on glslc's order of blocks.

    That is an `if`'s first branch, then its second, and then the block where they meet.
    """
    given = {number: int.from_bytes(value, "little") for number, value in constants}
    overrides: dict[int, Any] = {}
    known: dict[int, Any] = {}
    pieces, done, void, merge, previous = [], 0, 0, 0, 0
    dead_from: dict[int, int] = {}  # the first label of an untaken branch -> the first label after it
    dead_until = 0
    for at, opcode, operands in _instructions(code):
        if opcode == _DECORATE and operands[1] == _SPEC_ID and operands[2] in given:
            overrides[operands[0]] = given[operands[2]]
        elif opcode == _TYPE_VOID:
            void = operands[0]
        elif opcode in (_TRUE, _FALSE, _SPEC_TRUE, _SPEC_FALSE):
            known[operands[1]] = bool(overrides.get(operands[1], opcode in (_TRUE, _SPEC_TRUE)))
        elif opcode in (_CONSTANT, _SPEC_CONSTANT) and len(operands) == 3:
            known[operands[1]] = overrides.get(operands[1], operands[2])
        elif opcode == _SPEC_OP and operands[2] in _OPERATIONS and all(item in known for item in operands[3:]):
            known[operands[1]] = _OPERATIONS[operands[2]](*(known[item] for item in operands[3:]))
        elif opcode == _SELECTION_MERGE:
            merge = operands[0]
        elif opcode == _BRANCH_IF and previous == _SELECTION_MERGE and operands[0] in known:
            condition, first, second = operands[:3]
            untaken, end = (second, merge) if known[condition] else (first, second)
            if untaken != merge:
                dead_from[untaken] = end
        elif opcode == _LABEL and dead_until in (0, operands[0]):
            dead_until = dead_from.get(operands[0], 0)
        elif opcode == _CALL and dead_until:
            undefined = [] if operands[0] == void else [3 << 16 | _UNDEF, *operands[:2]]
            pieces += [code[done : 4 * at], np.array(undefined, np.uint32).tobytes()]
            done = 4 * (at + 1 + len(operands))
        previous = opcode
    return b"".join([*pieces, code[done:]])
