"""Reads what pruning needs from SPIR-V: the blocks, their branches, and the integers that constants may decide."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

# Opcodes, as the SPIR-V specification numbers them.
_NAME, _ENTRY_POINT, _TYPE_VOID, _TYPE_BOOL, _TYPE_INT, _TRUE, _FALSE, _CONSTANT = 5, 15, 19, 20, 21, 41, 42, 43
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_OP, _FUNCTION, _PARAMETER, _FUNCTION_END = 48, 49, 50, 52, 54, 55, 56
CALL, _VARIABLE, _LOAD, _STORE, _DECORATE, _COPY, LOGICAL_OR, LOGICAL_AND = 57, 59, 61, 62, 71, 83, 166, 167
PHI, LOOP_MERGE, _SELECTION_MERGE, LABEL, BRANCH, BRANCH_IF, SWITCH, UNREACHABLE = *range(245, 252), 255
_SPEC_ID = 1  # the decoration that numbers a specialization constant
_WORD, _SIGN = 1 << 32, 1 << 31

# Every value is a bool, or the bits of a 32-bit integer as an unsigned number. None stands for an undefined result.
OPERATIONS: dict[int, Callable[..., int | None]] = {
    _COPY: int,
    124: int,  # OpBitcast
    128: lambda a, b: (a + b) % _WORD,
    130: lambda a, b: (a - b) % _WORD,
    132: lambda a, b: a * b % _WORD,
    134: lambda a, b: a // b if b else None,
    137: lambda a, b: a % b if b else None,
    164: operator.eq,
    165: operator.ne,
    LOGICAL_OR: operator.or_,
    LOGICAL_AND: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    194: lambda a, b: a >> b if b < 32 else None,
    196: lambda a, b: (a << b) % _WORD if b < 32 else None,
    197: operator.or_,
    199: operator.and_,
}
for _opcode, _compare in zip((172, 174, 176, 178), (operator.gt, operator.ge, operator.lt, operator.le), strict=True):
    OPERATIONS[_opcode] = _compare
    OPERATIONS[_opcode + 1] = lambda a, b, compare=_compare: compare(a ^ _SIGN, b ^ _SIGN)  # the signed twin

Span = tuple[int, int]  # the first word of some instructions, and the word after them


class Step(NamedTuple):
    """One of OPERATIONS, a phi, or a call. A call's operands are the function, and then the values that it is given."""

    opcode: int
    result: int
    operands: list[int]


@dataclass(eq=False)
class Block:
    start: int
    end: int = 0
    exit_start: int = 0  # where its merge instruction begins, or else its last one
    exit: list[int] = field(default_factory=list)  # the last instruction: its opcode, and then its operands
    merge: list[int] = field(default_factory=list)  # the merge instruction, likewise
    steps: list[Step] = field(default_factory=list)
    phis: list[tuple[Span, list[int]]] = field(default_factory=list)
    notes: list[Span] = field(default_factory=list)  # the names and decorations of what it defines


@dataclass(eq=False)
class Function:
    spans: list[Span]  # all of it, and the names and decorations of itself and its parameters
    parameters: list[int] = field(default_factory=list)  # with 0 for one whose value cannot be followed
    blocks: dict[int, Block] = field(default_factory=dict)


@dataclass
class Module:
    entry: int = 0
    values: dict[int, int] = field(default_factory=dict)  # of the constants, with the defaults of those to be set
    spec_ids: dict[int, int] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)  # compute the other constants
    functions: dict[int, Function] = field(default_factory=dict)


@cache
def read(code: bytes) -> Module:
    module, words, at = Module(), memoryview(code).cast("I").tolist(), 5
    notes: dict[int, list[Span]] = {}  # the names and decorations of each id that a function may define
    scalars: set[int] = set()  # the types whose values are followed
    while at < len(words):
        opcode, end = words[at] & 0xFFFF, at + max(words[at] >> 16, 1)
        operands = words[at + 1 : end]
        if opcode == _FUNCTION:
            module.functions[operands[1]], end = _read_function(words, at, notes, scalars)
        elif opcode in (_NAME, _DECORATE):
            notes.setdefault(operands[0], []).append((at, end))
            if opcode == _DECORATE and operands[1] == _SPEC_ID:
                module.spec_ids[operands[2]] = operands[0]
        elif opcode == _ENTRY_POINT:
            module.entry = operands[1]
        elif _TYPE_VOID <= opcode < _TRUE and operands:  # a type, whose id comes first
            notes.pop(operands[0], None)
            if opcode == _TYPE_BOOL or (opcode == _TYPE_INT and operands[1] == 32):
                scalars.add(operands[0])
        elif _TRUE <= opcode <= _VARIABLE:  # a constant or a global variable, whose id follows its type
            notes.pop(name := operands[1], None)
            if opcode in (_TRUE, _FALSE, _SPEC_TRUE, _SPEC_FALSE):
                module.values[name] = opcode in (_TRUE, _SPEC_TRUE)
            elif opcode in (_CONSTANT, _SPEC_CONSTANT) and operands[0] in scalars:
                module.values[name] = operands[2]
            elif opcode == _SPEC_OP and operands[0] in scalars and operands[2] in OPERATIONS:
                module.steps.append(Step(operands[2], name, operands[3:]))
        at = end
    constants = module.values.keys() | {step.result for step in module.steps}
    for function in module.functions.values():
        _drop_unknowable_steps(function, constants)
    return module


def _read_function(words: list[int], at: int, notes: dict[int, list[Span]], scalars: set[int]) -> tuple[Function, int]:
    """Also returns the word after its end."""
    function, start = Function([]), at
    block = Block(at, notes=function.spans)  # This one only takes what comes before the first label.
    variables: list[int] = []
    stores: list[tuple[int, int, Block, int]] = []  # each one's pointer, value, block, and the steps before it there
    others: list[int] = []  # every word that may be a pointer in a use other than a load, a store or a call
    while (opcode := words[at] & 0xFFFF) != _FUNCTION_END:
        end = at + max(words[at] >> 16, 1)
        operands = words[at + 1 : end]
        if opcode == _LOAD:
            if operands[0] in scalars:
                block.steps.append(Step(_LOAD, operands[1], operands[2:3]))
        elif opcode == _STORE:
            stores.append((operands[0], operands[1], block, len(block.steps)))
            others.append(operands[1])
        elif opcode == LABEL:
            function.blocks[operands[0]] = block = Block(at)
            block.notes += notes.pop(operands[0], ())
        elif BRANCH <= opcode <= UNREACHABLE:
            block.exit, block.exit_start, block.end = [opcode, *operands], block.exit_start or at, end
        elif opcode in (LOOP_MERGE, _SELECTION_MERGE):
            block.merge, block.exit_start = [opcode, *operands], at
        elif opcode == _VARIABLE and len(operands) == 3:  # A fourth operand would be a first value.
            variables.append(operands[1])
        elif opcode == _PARAMETER:
            function.parameters.append(operands[1])
        elif opcode == CALL or (opcode in OPERATIONS and operands[0] in scalars):
            block.steps.append(Step(opcode, operands[1], operands[2:]))
        else:
            others += operands
            if opcode == PHI:
                block.phis.append(((at, end), operands))
                block.steps.append(Step(PHI, operands[1], operands[2:]))
        # An id that has a name or a decoration is defined as an instruction's second operand, before any other use.
        if len(operands) > 1 and operands[1] in notes and not LOOP_MERGE <= opcode <= UNREACHABLE:
            block.notes += notes.pop(operands[1])
        at = end
    function.spans.append((start, at + 1))
    _follow_variables(function, set(variables), stores, set(others))
    return function, at + 1


def _follow_variables(
    function: Function, variables: set[int], stores: list[tuple[int, int, Block, int]], escaped: set[int]
) -> None:
    """glslc keeps every variable and argument in memory. One that is written once stands here for that value."""
    steps = [(block, at, step) for block in function.blocks.values() for at, step in enumerate(block.steps)]
    written = Counter(store[0] for store in stores)
    passed = Counter(operand for _, _, step in steps if step.opcode == CALL for operand in step.operands)
    once = {store[0]: store[1:] for store in stores if written[store[0]] == 1 and store[0] in variables}
    once = {pointer: store for pointer, store in once.items() if pointer not in escaped}
    loaded = {step.operands[0] for _, _, step in steps if step.opcode == _LOAD}
    # A parameter that is not loaded from is either a value already, or of no interest.
    changed = loaded & (escaped | written.keys() | passed.keys())
    function.parameters = [0 if name in changed else name for name in function.parameters]
    pointers = {name for name in function.parameters if name in written or name in passed}
    for block, at, step in steps:
        if step.opcode == _LOAD:
            pointer = step.operands[0]
            source = once[pointer][0] if pointer in once and pointer not in passed else 0
            block.steps[at] = Step(_COPY, step.result, [pointer if pointer in function.parameters else source])
        elif step.opcode == CALL:
            for place, name in enumerate(step.operands):
                # The callee may write to it, so it must have been set afresh for this call alone.
                if name in once and passed[name] == 1 and once[name][1] is block and once[name][2] <= at:
                    step.operands[place] = once[name][0]
                elif name in pointers:
                    step.operands[place] = 0


def _drop_unknowable_steps(function: Function, constants: set[int]) -> None:
    """Most steps depend on a thread's number or on memory, and need not be tried for each pipeline."""
    knowable = {*function.parameters} - {0}
    for block in function.blocks.values():
        kept = []
        for step in block.steps:
            given = [name in constants or name in knowable for name in step.operands]
            if step.opcode == CALL:
                kept.append(step)
            elif any(given) if step.opcode in (PHI, LOGICAL_AND, LOGICAL_OR) else all(given):
                kept.append(step)
                knowable.add(step.result)
        block.steps = kept
