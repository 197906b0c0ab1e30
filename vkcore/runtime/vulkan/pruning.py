"""Drops from a shader the branches that a pipeline's constants rule out, and the functions that nothing calls then.

Drivers translate and inline every function before they fold constants, so the branches for other dtypes and the unused
steps of a formula would take most of their compile time. Constants are followed into the functions that they are
passed to. A block stays if any call can reach it.
"""

import struct
from collections.abc import Iterable, Iterator

from vkcore.runtime.vulkan import spirv
from vkcore.runtime.vulkan.spirv import BRANCH, BRANCH_IF, CALL, LABEL, LOOP_MERGE, PHI, SWITCH, Block, Function, Span

Known = dict[int, int]
Edges = dict[int, set[int]]  # for each block that can be reached, the blocks that it can be reached from


class _Unusual(Exception):
    """The module has a form that glslc does not write."""


def prune(code: bytes, constants: Iterable[tuple[int, bytes]]) -> bytes:
    module = spirv.read(code)
    known = module.values.copy()
    for number, value in constants:
        if (name := module.spec_ids.get(number)) in known:
            known[name] = int.from_bytes(value, "little")
    for step in module.steps:
        _compute(step, known)
    try:
        reached = _reach(module, known)
        edits = [edit for name, function in module.functions.items() for edit in _edits(function, reached.get(name))]
    except _Unusual:
        return code
    pieces, done = [], 0
    for (start, end), replacement in sorted(edits):
        pieces += [code[done : 4 * start], replacement]
        done = 4 * end
    return b"".join([*pieces, code[done:]])


def _compute(step: spirv.Step, known: Known) -> None:
    values = [known.get(name) for name in step.operands]
    if None not in values:
        if (result := spirv.OPERATIONS[step.opcode](*values)) is not None:
            known[step.result] = result
    elif step.opcode in (spirv.LOGICAL_AND, spirv.LOGICAL_OR) and (step.opcode == spirv.LOGICAL_OR) in values:
        known[step.result] = step.opcode == spirv.LOGICAL_OR


def _reach(module: spirv.Module, constants: Known) -> dict[int, Edges]:
    """The branches that can be taken, in each function that can be called."""
    reached: dict[int, Edges] = {}
    calls: list[tuple[int, ...]] = [(module.entry,)]  # each a function, and its arguments with -1 for the unknown
    seen = set(calls)
    for name, *arguments in calls:
        function, known = module.functions[name], constants.copy()
        known |= {key: value for key, value in zip(function.parameters, arguments, strict=True) if key and value >= 0}
        edges: Edges = {next(iter(function.blocks)): set()}
        for call in _walk(function, known, edges):
            if call not in seen:
                seen.add(call)
                calls.append(call)
        merged = reached.setdefault(name, {})
        for label, sources in edges.items():
            merged.setdefault(label, set()).update(sources)
    return reached


def _walk(function: Function, known: Known, edges: Edges) -> Iterator[tuple[int, ...]]:
    """Fills in `edges` for one call of the function, and yields the calls that it makes."""
    blocks = function.blocks
    for label, block in blocks.items():
        if label not in edges:
            continue
        for step in block.steps:
            if step.opcode == CALL:
                yield step.operands[0], *[known.get(name, -1) for name in step.operands[1:]]
            elif step.opcode != PHI:
                _compute(step, known)
            elif all(blocks[source].start < block.start for source in step.operands[1::2]):
                pairs = zip(step.operands[::2], step.operands[1::2], strict=True)
                values = {known.get(name, -1) for name, source in pairs if source in edges[label]}
                if len(values) == 1 and (value := values.pop()) >= 0:
                    known[step.result] = value
        for target in _targets(block, known):
            if target not in blocks or (target not in edges and blocks[target].start < block.start):
                raise _Unusual
            edges.setdefault(target, set()).add(label)


def _targets(block: Block, known: Known) -> list[int]:
    if not block.exit:
        raise _Unusual
    opcode, *operands = block.exit
    if opcode == BRANCH_IF:
        # Only an `if` is decided. A loop's test has no merge instruction of its own, and is left to the driver.
        condition = known.get(operands[0]) if block.merge and block.merge[0] != LOOP_MERGE else None
        return operands[1:3] if condition is None else [operands[1 if condition else 2]]
    if opcode == SWITCH:
        if len(operands) % 2:
            raise _Unusual
        selector, cases = known.get(operands[0]), zip(operands[2::2], operands[3::2], strict=True)
        return [operands[1], *[target for number, target in cases if selector in (None, number)]]
    return operands if opcode == BRANCH else []


def _edits(function: Function, edges: Edges | None) -> Iterator[tuple[Span, bytes]]:
    blocks = function.blocks
    if edges is None:
        notes = [span for block in blocks.values() for span in block.notes]
        yield from ((span, b"") for span in (*function.spans, *notes))
        return
    stubs: dict[int, bytes] = {}  # A merge instruction's blocks must exist, even if nothing reaches them.
    for label in edges:
        block = blocks[label]
        for span, operands in block.phis:
            pairs = zip(operands[2::2], operands[3::2], strict=True)
            yield span, _encoded(PHI, *operands[:2], *[word for p in pairs if p[1] in edges[label] for word in p])
        opcode, *operands = block.exit
        if opcode == BRANCH_IF and len(taken := [to for to in operands[1:3] if label in edges.get(to, ())]) == 1:
            if any(blocks[other].exit[0] != BRANCH for other in edges.get(block.merge[1], set()) - {label}):
                raise _Unusual  # Such a branch to the merge block is valid only while the `if` is there.
            yield (block.exit_start, block.end), _encoded(BRANCH, *taken)
            continue
        if opcode == SWITCH:
            cases = zip(operands[2::2], operands[3::2], strict=True)
            kept = [word for case in cases if label in edges.get(case[1], ()) for word in case]
            yield (block.exit_start, block.end), _encoded(*block.merge) + _encoded(SWITCH, *operands[:2], *kept)
        if block.merge:
            stubs.setdefault(block.merge[1], _encoded(spirv.UNREACHABLE))
        if block.merge and block.merge[0] == LOOP_MERGE and block.merge[2] not in edges:
            if block.phis:
                raise _Unusual
            stubs[block.merge[2]] = _encoded(BRANCH, label)
    for label, block in blocks.items():
        if label not in edges:
            yield (block.start, block.end), _encoded(LABEL, label) + stubs[label] if label in stubs else b""
            yield from ((span, b"") for span in block.notes)


def _encoded(opcode: int, *operands: int) -> bytes:
    return struct.pack(f"<{1 + len(operands)}I", 1 + len(operands) << 16 | opcode, *operands)
