"""Comparison with eager PyTorch."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import vkcore
from vkcore.program import container
from vkcore.program.program import Program

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def module_of(function: Callable[..., Any]) -> torch.nn.Module:
    """A module whose forward is `function`, with the same parameters."""
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})()


def assert_same(actual: Any, expected: Any, tolerance: float | None = None) -> None:
    """The same nesting, shapes and dtypes; integers exactly; floats within `tolerance` of the largest finite value."""
    (ours, our_nesting), (theirs, their_nesting) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert our_nesting.num_leaves == their_nesting.num_leaves, f"got {our_nesting}, expected {their_nesting}"
    for one, other in zip(ours, theirs, strict=True):
        if not isinstance(other, torch.Tensor):
            assert one == other and type(one) is type(other), f"got {one!r}, expected {other!r}"
            continue
        margin = 0.0
        if other.is_floating_point() or other.is_complex():
            finite = other[other.isfinite()].abs()
            largest = float(finite.max()) if finite.numel() else 0.0
            margin = largest * (_TOLERANCES.get(other.dtype, 1e-4) if tolerance is None else tolerance)
        torch.testing.assert_close(one, other, rtol=0, atol=margin, equal_nan=True)


def assert_matches_eager(
    model: torch.nn.Module | Callable[..., Any],
    args: Sequence[Any],
    *,
    more_args: Iterable[Sequence[Any]] = (),
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    fallback: bool = False,
    **options: Any,
) -> Program:
    """Compile at `args`, save and load, and compare with eager at `args` and then at each of `more_args`.

    It runs in the checking mode, and by default no op may fall back. `reference` stands in for the model where they
    should differ, as with quantized weights. `options` go to `vkcore.compile`. Returns the program, for its report.
    """
    module = model if isinstance(model, torch.nn.Module) else module_of(model)
    program = vkcore.compile(module, tuple(args), fallback=fallback, **options)
    reference = reference or copy.deepcopy(module)
    if tolerance is None and options.get("precision") == "fp16":
        tolerance = _TOLERANCES[torch.float16]
    with vkcore.load(container.from_bytes(container.to_bytes(program)), check=True) as loaded, torch.no_grad():
        for inputs in (args, *more_args):
            ours, theirs = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(inputs), tuple(inputs)))
            assert_same(loaded(*ours), reference(*theirs), tolerance)
            assert_same(ours, theirs, tolerance)  # inputs change only as they do in eager
    return program
