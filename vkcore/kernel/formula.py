"""Elementwise float programs, which formula.glsl runs from specialization constants."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vkcore.kernel.abi import (
    INSTRUCTIONS,
    MAX_INPUTS,
    MAX_NUMBERS,
    MAX_STEPS,
    OPERAND_SHIFTS,
    ROUNDING_SHIFT,
    ROUNDINGS,
)

MAX_EPILOGUE_OPERANDS = 3

# A step is (instruction, rounding, *operands). An operand is a float, an earlier step's index, or -1 - i for input i.
Steps = tuple[tuple[Any, ...], ...]


@dataclass(frozen=True, eq=False)
class Expr:
    """A float32 expression: built with + - * /, or as `Expr.of("tanh", x)`. Comparisons give 0 or 1."""

    instruction: str
    operands: tuple[Any, ...]
    rounding: str = ""

    @staticmethod
    def input(index: int) -> Expr:
        return Expr("input", (index,))

    @staticmethod
    def of(instruction: str, *operands: Expr | float) -> Expr:
        if instruction not in INSTRUCTIONS or INSTRUCTIONS[instruction][1] != len(operands):
            raise ValueError(f"no instruction {instruction} takes {len(operands)} operands")
        return Expr(instruction, tuple(item if isinstance(item, Expr) else float(item) for item in operands))

    def rounded(self, dtype: str) -> Expr:
        """The value after a trip through a tensor of `dtype`."""
        if dtype not in ROUNDINGS or dtype == self.rounding:
            return self
        return replace(Expr.of("copy", self) if self.instruction == "input" or self.rounding else self, rounding=dtype)

    def __add__(self, other: Expr | float) -> Expr:
        return Expr.of("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return Expr.of("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return Expr.of("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return Expr.of("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return Expr.of("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return Expr.of("div", other, self)

    def __neg__(self) -> Expr:
        return Expr.of("neg", self)

    __radd__, __rmul__ = __add__, __mul__

    def steps(self) -> Steps:
        """The expression as plain data, fit to be an argument of a node."""
        steps: list[tuple[Any, ...]] = []
        seen: dict[Expr, int] = {}

        def visit(item: Expr | float) -> int | float:
            if not isinstance(item, Expr):
                return item
            if item.instruction == "input":
                return -1 - item.operands[0]
            if item not in seen:
                steps.append((item.instruction, item.rounding, *map(visit, item.operands)))
                seen[item] = len(steps) - 1
            return seen[item]

        visit(Expr.of("copy", self) if self.instruction == "input" else self)
        return tuple(steps)

    @staticmethod
    def from_steps(steps: Steps, inputs: Sequence[Expr | None]) -> Expr:
        """The inverse of `steps`, with these expressions as its inputs."""
        done: list[Expr] = []
        for instruction, rounding, *operands in steps:
            parts = [
                item if isinstance(item, float) else done[item] if item >= 0 else inputs[~item] for item in operands
            ]
            done.append(Expr(instruction, tuple(parts), rounding))
        return done[-1]


def fits(steps: Steps, input_count: int) -> bool:
    """Whether one dispatch can run `steps`."""
    numbers = {struct.pack("<d", item) for step in steps for item in step[2:] if isinstance(item, float)}
    return 0 < len(steps) <= MAX_STEPS and input_count <= MAX_INPUTS and len(numbers) <= MAX_NUMBERS


def encode(steps: Steps, input_count: int) -> dict[str, Any]:
    """The constants of formula.glsl. Raises ValueError if the steps make no formula that it can run."""
    if not fits(steps, input_count):
        raise ValueError("the formula is too long for one dispatch")
    numbers: dict[bytes, int] = {}  # keyed by their bits, so that -0.0 differs from 0.0 and NaN equals itself
    constants: dict[str, Any] = {"STEP_COUNT": len(steps), "VK_OPCODES": 0}
    for index, (instruction, rounding, *operands) in enumerate(steps):
        opcode = INSTRUCTIONS[instruction][0]
        word = opcode | ROUNDINGS[rounding] << ROUNDING_SHIFT
        constants["VK_OPCODES"] |= 1 << opcode - 1
        for shift, item in zip(OPERAND_SHIFTS, operands, strict=False):
            if isinstance(item, float):
                slot = numbers.setdefault(struct.pack("<d", item), len(numbers))
                constants[f"NUMBER_{slot}"] = item
                register = MAX_INPUTS + slot
            elif -input_count <= item < index:
                register = ~item if item < 0 else MAX_INPUTS + MAX_NUMBERS + item
            else:
                raise ValueError("a formula reads a value that it does not have")
            word |= register << shift
        constants[f"STEP_{index}"] = word
    return constants
