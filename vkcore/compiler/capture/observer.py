"""Watches the calls that `forward` makes to PyTorch while it is traced, and checks that a second run repeats them.

Many models test whether a size is 1, and then make the same calls either way. Running `forward` again, with the answers
that it would get at that size and with the recorded result for each call, proves this without reading any weight.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from vkcore.compiler.capture import assumptions, attributes
from vkcore.compiler.capture.assumptions import Assumptions, Question
from vkcore.compiler.capture.explanations import users_line
from vkcore.compiler.capture.exported import SYMBOLIC

# These read a tensor's type or layout and change nothing, so the two runs need not make the same ones.
_QUERIES = frozenset(
    {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "size", "dim", "numel", "stride", "element_size"}
    | {"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex", "is_contiguous"}
    | {"__len__", "__hash__", "sym_min", "sym_max", "sym_float", "sym_int"}
)
# A second run would see the final shapes of tensors that were reshaped in place, and would trace control flow anew.
_NOT_REPEATABLE = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "resize_", "resize_as_", "set_", "__set__"}
    | {"cond", "map_impl", "while_loop", "scan"}
)
_MOST_SECOND_RUNS = 6
_log = logging.getLogger(__name__)


class _Call(NamedTuple):
    function: Any
    arguments: Any
    result: Any


class _Diverged(BaseException):
    """The second run did something else than the first. It is no Exception, so that the model cannot catch it."""


class Observer(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, asked: Assumptions, smallest: int) -> None:
        """`asked` fills up as the model runs. No dynamic size is below `smallest`."""
        super().__init__()
        self._model, self._asked, self._smallest = model, asked, smallest
        self._calls: list[_Call] = []
        self._expected: Iterator[_Call] | None = None  # set during a second run
        self._shape_env: Any = None
        self.names: set[str] = set()  # of the functions that were called and the attributes that were read
        self.harmless: list[dict[Question, Any]] = []  # other answers with which forward does exactly the same
        self.guard_lines: dict[int, str] = {}  # the user's line for each of the ShapeEnv's guards, by position
        self.training_call: str | None = None  # the first call that acts as in training, with its line

    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(forward, args, kwargs)
        finally:
            self._calls = []

    @property
    def guards(self) -> list[tuple[Any, str]]:
        """What tracing came to assume of the sizes, with the user's line that made it."""
        return [(self._shape_env.guards[position].expr, line) for position, line in self.guard_lines.items()]

    def _run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, nesting = pytree.tree_flatten((args, kwargs))
        sizes = [size for leaf in leaves for size in getattr(leaf, "shape", [leaf]) if isinstance(size, torch.SymInt)]
        if not sizes:
            with self:
                return forward(*args, **kwargs)
        self._shape_env = sizes[0].node.shape_env
        before = attributes.Snapshot(self._model)
        with self, assumptions.listening(self._noting_guards(assumptions.current_listener())):
            result = forward(*args, **kwargs)
        asked = assumptions.updated(self._asked, self._shape_env)
        if not (alternatives := self._other_answers(asked, sizes)):
            return result
        after, outcome = attributes.Snapshot(self._model), self._outcome(result)
        for answers in alternatives:
            before.restore()
            args, kwargs = pytree.tree_unflatten(leaves, nesting)
            if self._repeats(functools.partial(forward, *args, **kwargs), asked, answers, outcome):
                self.harmless.append(answers)
        after.restore()
        return result

    def _other_answers(self, asked: Assumptions, sizes: list[Any]) -> list[dict[Question, Any]]:
        """The ways in which the model's truth tests come out otherwise at small sizes."""
        if self.names & _NOT_REPEATABLE:
            return []
        examples = {size.node.expr: size.node.hint for size in sizes if size.node.expr.is_Symbol}
        lows = dict.fromkeys(examples, self._smallest)
        found: list[dict[Question, Any]] = []
        for point in assumptions.small_points(map(assumptions.symbols_in, asked), lows, (0, 1, 2)):
            answers = assumptions.corrections(asked, examples | point)
            if answers and answers not in found and all(type(answer) is bool for answer in answers.values()):
                found.append(answers)
        return found[:_MOST_SECOND_RUNS]

    def _outcome(self, result: Any) -> list[Any]:
        leaves, nesting = pytree.tree_flatten(result)
        return [leaves, nesting, attributes.held_values(self._model)]

    def _repeats(self, run: Callable[[], Any], asked: Assumptions, answers: dict[Question, Any], outcome: Any) -> bool:
        def answer(question: Question, where: str, ask: Callable[[], Any]) -> Any:
            if question not in asked:
                raise _Diverged(where, question)
            result = answers[question] if question in answers else ask()
            if isinstance(result, torch.SymBool):  # `n > 1 and x` gives the comparison itself when that is false
                return answers.get(Question(bool, (result.node.expr,)), result)
            return result

        self._expected = iter(self._calls)
        try:
            with self, _hidden_from_export(), assumptions.listening(answer), self._shape_env.suppress_guards():
                result = run()
            return next(self._expected, None) is None and _same(self._outcome(result), outcome)
        except (_Diverged, Exception) as error:
            _log.debug("With the answers %s, forward goes another way: %r", answers, error)
            return False
        finally:
            self._expected = None

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # torch.cond has Dynamo trace its branches, and this method with them
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
        if name in _QUERIES:
            return function(*args, **kwargs)
        if self._expected is not None:
            call = next(self._expected, None)
            if call is None or call.function != function or not _same(call.arguments, (args, kwargs)):
                raise _Diverged(name)
            return _copied(call.result)
        self.names.add(name)
        if self.training_call is None and _acts_as_in_training(name, args, kwargs):
            self.training_call = f"{name} at {users_line()}"
        if self._shape_env is None:
            return function(*args, **kwargs)
        count = len(self._shape_env.guards)
        result = function(*args, **kwargs)
        self._note_guards(count)
        self._calls.append(_Call(function, _copied((args, kwargs)), _copied(result)))
        return result

    def _noting_guards(self, listener: assumptions.Listener) -> assumptions.Listener:
        def listen(*question: Any) -> Any:
            count = len(self._shape_env.guards)
            result = listener(*question)
            self._note_guards(count)
            return result

        return listen

    def _note_guards(self, start: int) -> None:
        if positions := range(start, len(self._shape_env.guards)):
            self.guard_lines |= dict.fromkeys(positions, users_line())


@contextmanager
def _hidden_from_export() -> Iterator[None]:
    """Export also watches calls of modules and assignments to buffers. A second run must not reach it that way."""
    is_autocasting, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        with (
            mock.patch.object(torch.nn.Module, "__call__", torch.nn.Module._wrapped_call_impl),
            mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks, clear=True),
        ):
            yield
    finally:  # the run may have been stopped halfway into an autocast block
        torch.set_autocast_enabled("cpu", is_autocasting)
        torch.set_autocast_dtype("cpu", dtype)


def _acts_as_in_training(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "batch_norm":
        return kwargs.get("training") is True and len(args) > 1 and args[1] is not None
    rate = kwargs.get("p" if "dropout" in name else "dropout_p")
    return isinstance(rate, float) and rate > 0 and kwargs.get("training", True) is True


def _copied(item: Any) -> Any:
    """The model may change a list after it has passed it to a call, or got it from one."""
    if type(item) in (list, tuple):
        return type(item)(map(_copied, item))
    return {key: _copied(part) for key, part in item.items()} if type(item) is dict else item


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other) or isinstance(one, torch.Tensor):
        return False
    if isinstance(one, SYMBOLIC):
        return one.node.expr == other.node.expr
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict):
        return _same(list(one.items()), list(other.items()))
    if isinstance(one, slice):
        return _same((one.start, one.stop, one.step), (other.start, other.stop, other.step))
    return repr(one) == repr(other) if isinstance(one, float) else (one == other) is True
