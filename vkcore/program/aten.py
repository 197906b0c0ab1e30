"""Calls PyTorch's ops with a node's arguments. Importing this module imports torch."""

import importlib
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from vkcore.program.arrays import from_torch, to_torch

_PLACEMENT_ARGS = {"device", "layout", "pin_memory", "memory_format", "generator"}


def lookup(name: str) -> Any:
    """The op overload with this name, or None. The name may come from a file, so it never chooses what is imported."""
    try:
        namespace, packet, overload = name.split(".")
        if namespace == "torch_nn":
            with suppress(ImportError):  # PyTorch defines these ops only when they are first used
                importlib.import_module("torch.nn.modules.linear_cross_entropy")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, ValueError, RuntimeError, TypeError):
        return None
    return op if isinstance(op, torch._ops.OpOverload) else None


@cache
def parameters(op: Any) -> list[Any]:
    """The schema's arguments that a node holds."""
    return [argument for argument in op._schema.arguments if argument.name not in _PLACEMENT_ARGS]


def impurity(op: Any) -> str | None:
    """Why a program may not hold `op`, if so. Files are not trusted, so an op may only compute on its arguments."""
    schema = op._schema
    if schema.is_mutable:
        return "it changes its arguments"
    is_known = _computes(op) if is_built_in(op) else not _is_torchs_own(op)
    return None if is_known else "it is not a pure tensor op"


def _computes(op: Any) -> bool:
    name, returns = op._schema.name.partition("::")[2], op._schema.returns
    if not returns:
        return name.startswith(("_assert", "sym_constrain_range", "_linalg_check_errors"))
    takes_tensor = any("Tensor" in str(argument.type) for argument in op._schema.arguments)
    gives_tensor = all("Tensor" in str(result.type) for result in returns)
    is_unchecked = any(
        word in name for word in ("file", "unsafe", "sparse", "nested", "_test", "_reshape_alias", "zerotensor")
    )
    return torch._C._dispatch_has_kernel(op.name()) and (takes_tensor or gives_tensor) and not is_unchecked


def _is_torchs_own(op: Any) -> bool:
    """Whether `op` was not defined from Python by the user or a plugin."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    if definition is not None:
        return str(definition._init_fn.__module__).partition(".")[0] == "torch"
    return (
        op.name() not in torch.library._defs
        or torch.__path__[0] in _registration(op)
        or op.namespace.startswith(("_", "c10d"))
    )


def _registration(op: Any) -> str:
    """PyTorch's note of the file and line that defined `op`."""
    return next((line for line in torch._C._dispatch_dump(op.name()).splitlines() if line.startswith("debug:")), "")


def defining_module(op: Any) -> str | None:
    """The name of the Python module that defined a custom op, if that is known."""
    if definition := torch._library.custom_ops.OPDEFS.get(op._schema.name):
        return getattr(definition._init_fn, "__module__", None)
    path = _registration(op).partition("registered at ")[2].rpartition(":")[0]
    modules = [(name, vars(module)) for name, module in list(sys.modules.items()) if hasattr(module, "__dict__")]
    return next((name for name, contents in modules if contents.get("__file__") == path), None)


def with_import_advice(reason: str, op: Any) -> str:
    """Adds what a new process must import to the reason why `op` runs in PyTorch. A file keeps that reason."""
    if is_built_in(op):
        return reason
    module = defining_module(op)
    return reason + (
        "; define it before loading" if module in (None, "__main__") else f"; import {module} before loading"
    )


def cure_for_missing(reason: str) -> str:
    """What to do about an op that this process lacks, given the reason that `with_import_advice` made."""
    if advice := re.search(r"; import ([\w.]+) before loading$", reason):
        return f"Import the module that defines it before loading: import {advice[1]}."
    return "Import the module that defines it, or upgrade torch."


def is_built_in(op: Any) -> bool:
    return op.namespace in ("aten", "prims", "torch_nn")


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


class Settings(NamedTuple):
    """What an op takes from its process, besides its arguments."""

    threads: int
    dtype: Any
    generator: np.ndarray | None

    @staticmethod
    def for_op(op: Any) -> "Settings":
        generator = torch.get_rng_state().numpy() if is_random(op) else None
        return Settings(torch.get_num_threads(), torch.get_default_dtype(), generator)

    def adopt(self) -> None:
        if self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.dtype)
        self.adopt_generator()

    def adopt_generator(self) -> None:
        if self.generator is not None:
            torch.set_rng_state(torch.from_numpy(self.generator))


def run(op: Any, args: Sequence[Any]) -> list[Any]:
    """Calls `op` with arrays and scalars, and returns a flat list of them."""

    def convert(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return [convert(item) for item in arg]
        if not isinstance(arg, np.ndarray):
            return arg
        # In the graph a tensor is its elements alone, so ops that look at strides must see the dense ones.
        sees_strides = any(word in op.name() for word in ("view", "strided"))
        return to_torch(np.array(arg, order="C") if sees_strides and not arg.flags.c_contiguous else arg)

    named = {}
    for parameter, arg in zip(parameters(op), args, strict=True):
        is_dtype = isinstance(arg, str) and "ScalarType" in str(parameter.real_type)
        named[parameter.name] = getattr(torch, arg) if is_dtype else convert(arg)
    positional = []
    for argument in op._schema.arguments:
        if argument.name not in named:
            named[argument.name] = torch.device("cpu") if argument.name == "device" else argument.default_value
            if argument.has_default_value():
                del named[argument.name]
        if not argument.kwarg_only:
            positional.append(named.pop(argument.name, argument.default_value))
    with torch.no_grad(), torch._C._DisableAutocast():  # the graph has fixed every dtype
        result = op(*positional, **named)
    results = torch.utils._pytree.tree_leaves(result) if op._schema.returns else []
    return [
        from_torch(item) if isinstance(item, torch.Tensor) else np.empty(0, np.float32) if item is None else item
        for item in results
    ]
