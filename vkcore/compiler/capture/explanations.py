"""Turns PyTorch's tracing errors into refusals that name the user's line and a cure."""

from __future__ import annotations

import linecache
import logging
import re
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import sympy

from vkcore.errors import VkcoreError, first_line

SHAPES_EXAMPLE = "For a dynamic first axis of the only input, pass dynamic_shapes=({0: torch.export.Dim.AUTO},)."
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
_NOISY_LOGGERS = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)
# Each row holds a pattern for PyTorch's message, the cause to give in its place if any, and the cure.
_CURES = (
    (
        r"data-dependent expression|Could not extract specialized integer",
        "Python needs a value that is computed from a tensor's data, which tracing does not have.",
        "For a branch use torch.where or torch.cond. For a size or an index, keep it a tensor or state its range with "
        "torch._check.",
    ),
    (
        r"specialized it to be a constant \([01]\)|0/1 specialized",
        "A size is marked as dynamic but is 0 or 1 in the example, and tracing fixes such a size.",
        "Give an example in which that size is at least 2. The program will still accept a size of 1.",
    ),
    (
        r"Constraints violated|conflicts between user-specified ranges",
        None,
        "Change that code, narrow the Dim, or pass torch.export.Dim.AUTO to accept whichever sizes the code allows.",
    ),
    (
        r"is not an allowed operator type",
        "PyTorch cannot export one of the operations that the model applies to a dynamic size.",
        "Compute it with tensors, as in torch.scalar_tensor(n).sin(), or fix that size.",
    ),
    (r"dynamic_shapes", None, SHAPES_EXAMPLE),
    (r"\.numpy\(\)|data pointer", None, "Use PyTorch's ops there, or wrap that code in a torch.library.custom_op."),
    (r"in output, which is not a known type", None, "Return tensors, or containers or objects that hold them."),
)
_GENERAL_CURE = "Check that the model runs on these examples in PyTorch, and that it uses only PyTorch's ops."


def is_installed(path: str) -> bool:
    """Whether a source file belongs to an installed library, as opposed to the user's own project."""
    return path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path


def users_line(frames: Iterable[tuple[Any, int]] = ()) -> str:
    """The innermost of the user's lines in `frames` or on the stack, and the line of a library that it led to."""
    library = ""
    for frame, number in (*frames, *traceback.walk_stack(sys._getframe(1))):
        path, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
        is_pythons = package in sys.stdlib_module_names and package != "__main__"
        if package in ("torch", "sympy", "vkcore") or is_pythons or (path.startswith("<") and package != "__main__"):
            continue
        source = linecache.getline(path, number).strip()
        line = f"{path}:{number}" + (f" (`{source}`)" if source else "")
        if not is_installed(path):
            return f"{library}, reached from {line}" if library else line
        library = library or line
    return library or "an unknown line"


@contextmanager
def explained(what: str, guards: Callable[[], list[tuple[Any, str]]] = list) -> Iterator[None]:
    """Raises any error as a VkcoreError. `guards` gives the conditions on sizes, with the lines that made them."""
    try:
        yield
    except VkcoreError:
        raise
    except Exception as error:
        message = str(error)
        rows = (row for row in _CURES if re.search(row[0], message))
        _, cause, cure = next(rows, ("", None, _GENERAL_CURE))
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        if cause is None and (items := _violations(message)):
            cause, line = items, _narrowing_line(guards()) or line
        raise VkcoreError(f"{what} at {line}: {(cause or _first_sentence(error)).rstrip('.')}. {cure}") from error


def _violations(message: str) -> str:
    """Export's message about dynamic sizes starts with advice on logging. What is wrong follows, as a list."""
    if not message.startswith(("Constraints violated", "Found the following conflicts")):
        return ""
    items = " ".join(re.findall(r"^ *- (.+)", message, re.MULTILINE))
    return re.sub(r" If you're using .*?(mark_dynamic|Dim\.AUTO)\.", "", items)


def _first_sentence(error: Exception) -> str:
    return re.split(r" (?:See|For more information about this error, see:) https?:", first_line(error))[0]


def _narrowing_line(guards: list[tuple[Any, str]]) -> str | None:
    """The line that most likely broke a Dim's promise: one that fixes a size, or else one that limits it."""
    fixing = [line for expr, line in guards if isinstance(expr, sympy.Eq) and len(expr.free_symbols) == 1]
    limiting = [line for expr, line in guards if not isinstance(expr, sympy.Ne)]
    return next(iter(fixing + limiting + [line for _, line in guards]), None)


class _WithoutGraphs:
    """Stands in for stderr, and drops the half-traced graph that export prints when it fails."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._has_dropped = stream, False

    def write(self, text: str) -> int:
        is_its_line_end = self._has_dropped and text == "\n"
        self._has_dropped = text.startswith("\n") and text.lstrip().startswith("def forward(")
        return len(text) if self._has_dropped or is_its_line_end else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def quietly() -> Iterator[list[str]]:
    """Keeps PyTorch's own complaints about tracing off the terminal, and collects those that it logs."""
    messages: list[str] = []
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or threading.get_ident() != thread:
            return True  # the user asked for it with TORCH_LOGS, or it is not about this model
        messages.append(record.getMessage())
        return False

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns about its own internals
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")  # these become buffers
        if sys.stderr is not None:
            stack.enter_context(redirect_stderr(_WithoutGraphs(sys.stderr)))  # type: ignore[type-var]
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            logger.addFilter(keep)
            stack.callback(logger.removeFilter, keep)
        yield messages
