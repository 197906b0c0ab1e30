"""Writes the cases that `vkcore check` runs."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import vkcore
from vkcore.errors import VkcoreError
from vkcore.program.arrays import from_torch
from vkcore.registry import selection
from vkcore.selfcheck import case
from vkcore.testing.comparison import as_module

# These are wider than the tests' tolerances, because no driver's rounding may be taken for a fault.
_TOLERANCE, _HALF_TOLERANCE, _BFLOAT_TOLERANCE = 1e-3, 2e-2, 6e-2


def periodic(*shape: int, below: int | None = None) -> torch.Tensor:
    """Normal floats, or integers from 0 up to `below`, that repeat a short pattern, and so take little room in a case.

    Elementwise arithmetic with numbers keeps the pattern. Its length is a prime that is drawn anew for each tensor.
    """
    period, count = case.PERIODS[int(torch.randint(len(case.PERIODS), ()))], math.prod(shape)
    pattern = torch.randn(period) if below is None else torch.randint(below, (period,))
    return pattern.repeat(-(-count // period))[:count].clone().view(shape)


def write_check(
    path: str | os.PathLike[str],
    model: torch.nn.Module | Callable[..., Any],
    args: Sequence[torch.Tensor],
    *,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    feature: str = "",
    measures: str = "",
    **options: Any,
) -> None:
    """Compile `model`, and write it with `args` and eager's results as a case for `vkcore check`. Needs no driver.

    `path` is `checks/NAME.npz` in the plugin's package. The model takes tensors, and returns one or a tuple or list of
    them. `feature` is the plugin's feature that a user should disable if the case fails, in place of the whole plugin.
    `measures` is "bandwidth" or "flops" for a case that is also timed. `options` go to `vkcore.compile`.
    """
    if Path(path).suffix != ".npz":
        raise VkcoreError(f"`vkcore check` would not find {path}. End the name with .npz.")
    if measures not in ("", *case.MEASURES):
        raise VkcoreError(f"measures= takes {' or '.join(map(repr, case.MEASURES))}, not {measures!r}.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise VkcoreError(f"tolerance= takes a finite number that is not negative, not {tolerance!r}.")
    module = as_module(model)
    _require_tensors(args, "arguments")
    program = vkcore.compile(module, tuple(args), fallback=False, **options)
    if program.report.partitions != 1:
        raise VkcoreError(f"A case must be one GPU partition, not {program.report.partitions}. Simplify the model.")
    if feature and not _is_used(feature, program, module, args, options):
        raise VkcoreError(
            f"No plugin has a feature {feature!r} that changes this program's ops. Name another, or none."
        )
    with torch.no_grad():
        results = (reference or copy.deepcopy(module))(*(arg.clone() for arg in args))
    results = results if isinstance(results, tuple | list) else [results]
    _require_tensors(results, "results")
    if tolerance is None:
        dtypes = {tensor.dtype for tensor in (*args, *results)}
        has_halves = program.precision == "fp16" or torch.float16 in dtypes
        tolerance = _BFLOAT_TOLERANCE if torch.bfloat16 in dtypes else _HALF_TOLERANCE if has_halves else _TOLERANCE
    inputs, outputs = ([from_torch(tensor.detach()) for tensor in group] for group in (args, results))
    needs = [use.name for use in program.plugins if use.role == "needed"]
    header = case.Header(case.describe(inputs), case.describe(outputs), needs, tolerance, feature, measures)
    case.write(Path(path), case.Case(header, program, inputs, [case.sample(output) for output in outputs]))


def _require_tensors(items: Sequence[Any], what: str) -> None:
    if not all(isinstance(item, torch.Tensor) for item in items):
        raise VkcoreError(f"A case's {what} must all be tensors, with no nesting. Wrap the model in a function.")


def _is_used(feature: str, program: Any, module: Any, args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether disabling the feature takes some op off the GPU."""
    known = selection.for_compile(options.get("plugins"), ()).features
    disabled = [*options.get("disable", ()), *(name for name in known if name.partition(":")[2] == feature)]
    options = {**options, "disable": disabled}
    without = vkcore.compile(module, tuple(args), **options)
    return bool(_gpu_ops(program) - _gpu_ops(without))


def _gpu_ops(program: Any) -> set[str]:
    return {node.op for node in program.graph.nodes if node.place == "gpu"}
