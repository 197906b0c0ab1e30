"""Records what a model's Python code learns about dynamic sizes while it is traced.

PyTorch traces as if every dynamic size were at least 2. It answers `n > 1` with True and `max(n, 1)` with `n`, and
keeps no record of either. The record made here shows at which small sizes those answers are wrong.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import combinations, product
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from vkcore.compiler.capture.exported import SYMBOLIC, calls_in, user_inputs

Point = dict[Any, int]  # the symbols that differ from their examples, with their values
_MOST_SYMBOLS_VARIED = 3


class Question(NamedTuple):
    """A Python function, applied to sympy expressions of the sizes."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


class Answer(NamedTuple):
    result: Any  # a sympy expression
    where: str  # the function that asked, with its module


Assumptions = dict[Question, Answer]
Listener = Callable[[Question, str, Callable[[], Any]], Any]  # takes who asks, and a function for PyTorch's answer

CONVERSIONS = (bool, int, float)
_OPERATORS = "eq ne lt le gt ge abs mod floordiv"
_WATCHED: dict[str, Callable[..., Any]] = {
    **{f"__{kind.__name__}__": kind for kind in CONVERSIONS},
    **{f"__{name}__": getattr(operator, name) for name in _OPERATORS.split()},
    "__index__": int,
    "__sym_min__": min,
    "__sym_max__": max,
    "__rmod__": lambda divisor, number: number % divisor,
    "__rfloordiv__": lambda divisor, number: number // divisor,
}
# These only pass a question on, so the code that called them counts as the one that asks.
_RELAYING_MODULES = ("torch", "torch.overrides", "torch.fx.experimental.sym_node", __name__)
_RELAYING_FUNCTIONS = ("__torch_function__", "_tensor_min_max")
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Lets `listener` answer what code outside PyTorch asks about symbolic numbers in this thread."""
    with ExitStack() as stack:
        if _listener.get() is None:
            for kind, (name, function) in product(SYMBOLIC, _WATCHED.items()):
                if name in vars(kind):
                    stack.enter_context(mock.patch.object(kind, name, _watched(vars(kind)[name], function)))
            stack.enter_context(mock.patch.object(torch.SymInt, "__round__", _round))
        stack.callback(_listener.reset, _listener.set(listener))
        yield


def current_listener() -> Listener:
    listener = _listener.get()
    assert listener is not None
    return listener


def _round(number: Any, digits: int | None = None) -> Any:
    """PyTorch's own method ignores `digits`, which is wrong when rounding to tens or hundreds."""
    return number if digits is None or digits >= 0 else round(int(number), digits)


def _watched(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*operands: Any) -> Any:
        listener = _listener.get()
        where = listener and _asker(sys._getframe(1))
        if not (listener and where and all(isinstance(item, (*SYMBOLIC, int, float)) for item in operands)):
            return method(*operands)
        return listener(Question(function, tuple(map(expression, operands))), where, lambda: method(*operands))

    return watched


def _asker(frame: Any) -> str | None:
    """The name of the function that asks, or None if it is one of PyTorch's own ops."""
    while frame and (
        frame.f_globals.get("__name__") in _RELAYING_MODULES
        or frame.f_code.co_qualname.partition(".<")[0].endswith(_RELAYING_FUNCTIONS)
    ):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else "torch."
    return None if module.startswith(("torch.", "vkcore.compiler.")) else f"{module}.{frame.f_code.co_qualname}"


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


@contextmanager
def recorded() -> Iterator[Assumptions]:
    assumptions: Assumptions = {}

    def record(question: Question, where: str, ask: Callable[[], Any]) -> Any:
        result = ask()
        if result is not NotImplemented and question not in assumptions:
            assumptions[question] = Answer(expression(result), where)
        return result

    with listening(record):
        yield assumptions


def condition(question: Question, answer: Answer) -> Any:
    """The sympy condition under which a conversion to bool, int or float gives the recorded answer."""
    (operand,) = question.operands
    if isinstance(operand, sympy.Expr) and question.function is int and not operand.is_integer:
        return sympy.true  # truncating gives a symbolic integer, whose conversion is recorded too
    if isinstance(operand, sympy.Expr) and question.function is not bool:
        return sympy.Eq(operand, answer.result)
    holds = sympy.Ne(operand, 0) if isinstance(operand, sympy.Expr) else operand
    return holds if answer.result else sympy.Not(holds)


def value_at(expr: Any, sizes: Mapping[Any, int]) -> Any:
    """The Python number that `expr` is when its symbols have these values."""
    result = sympy.sympify(expr.xreplace({symbol: sympy.Integer(sizes[symbol]) for symbol in expr.free_symbols}))
    return int(result) if result.is_Integer else float(result) if isinstance(result, sympy.Expr) else bool(result)


def symbols_in(question: Question) -> frozenset[Any]:
    return frozenset().union(*(operand.free_symbols for operand in question.operands))


def corrections(assumptions: Assumptions, sizes: Mapping[Any, int]) -> dict[Question, Any]:
    """The true answer to each question that was answered wrongly for these sizes. It is None if Python would raise."""
    found = {}
    for question, answer in assumptions.items():
        if symbols_in(question) <= sizes.keys():
            try:
                truth = question.function(*(value_at(operand, sizes) for operand in question.operands))
                if truth != value_at(answer.result, sizes):
                    found[question] = truth
            except (ArithmeticError, AssertionError, TypeError, ValueError):
                found[question] = None
    return found


def updated(assumptions: Assumptions, shape_env: Any) -> Assumptions:
    """The same record, in terms of the symbols that remain after tracing has found some to be equal or constant."""
    return {
        updated_question(question, shape_env): answer._replace(result=shape_env.replace(answer.result))
        for question, answer in assumptions.items()
    }


def updated_question(question: Question, shape_env: Any) -> Question:
    return question._replace(operands=tuple(map(shape_env.replace, question.operands)))


def small_points(groups: Iterable[frozenset[Any]], lows: Mapping[Any, int], values: Iterable[int]) -> list[Point]:
    """The ways to give `values` to symbols of one group, with at least one of them below 2. Simple ones come first."""
    points = {
        tuple(zip(symbols, chosen, strict=True))
        for group in set(groups)
        if group <= lows.keys()
        for count in range(1, _MOST_SYMBOLS_VARIED + 1)
        for symbols in combinations([symbol for symbol in lows if symbol in group], count)
        for chosen in product(*([value for value in values if value >= lows[symbol]] for symbol in symbols))
        if min(chosen) < 2
    }
    order = {symbol: number for number, symbol in enumerate(lows)}
    return [dict(point) for point in sorted(points, key=lambda point: (len(point), [(order[s], n) for s, n in point]))]


def squeezed_axes(node: Any) -> list[int]:
    rank = node.args[0].meta["val"].ndim
    axes = node.args[1] if len(node.args) > 1 else range(rank)
    return [] if not rank else [axes] if isinstance(axes, int) else list(axes)


def of_squeezes(program: ExportedProgram) -> Assumptions:
    """A squeeze drops a dynamic axis only where its size is 1, so it tests that size too."""
    assumptions: Assumptions = {}
    for node in calls_in(program):
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            shape = node.args[0].meta["val"].shape
            for axis in squeezed_axes(node):
                if isinstance(shape[axis], torch.SymInt) and (size := shape[axis].node.expr).free_symbols:
                    assumptions[Question(bool, (sympy.Ne(size, 1),))] = Answer(sympy.true, "squeeze")
    return assumptions


def stored_guards(program: ExportedProgram) -> list[Any]:
    """The conditions that an earlier export assumed. A saved program keeps them only as Python source."""
    leaves = [node.meta.get("val") for node in user_inputs(program)]
    if not (sources := getattr(program, "_guards_code", None)):
        return []
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    scope = {"args": args, "kwargs": kwargs, "flat_args": leaves, **dict(zip(names, args, strict=False)), **kwargs}
    with recorded() as asked:
        for source in sources:
            # These errors mean that the guard is about something other than the inputs.
            with suppress(LookupError, AttributeError, TypeError, NameError):
                eval(f"bool({source})", {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": scope})
    return [condition(question, answer) for question, answer in asked.items() if question.function is bool]
