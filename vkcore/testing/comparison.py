"""Comparison with eager PyTorch."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch.utils import _pytree as pytree

import vkcore
from vkcore.program import container
from vkcore.program.program import Program

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def module_of(function: Callable[..., Any]) -> torch.nn.Module:
    """A module whose forward is `function`, with the same parameters."""
    # Export asks for a signature, which a built-in such as torch.sin lacks.
    forward = (lambda *args: function(*args)) if inspect.isbuiltin(function) else function
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(forward)})()


def as_module(model: torch.nn.Module | Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else module_of(model)


def tolerance_for(tolerance: float | None, options: Mapping[str, Any]) -> float | None:
    return _TOLERANCES[torch.float16] if tolerance is None and options.get("precision") == "fp16" else tolerance


def assert_same(actual: Any, expected: Any, tolerance: float | None = None) -> None:
    """The same nesting, shapes and dtypes; integers exactly; floats within `tolerance` of the largest finite value."""
    (ours, our_nesting), (theirs, their_nesting) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert our_nesting.num_leaves == their_nesting.num_leaves, f"got {our_nesting}, expected {their_nesting}"
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if not isinstance(other, torch.Tensor):
            assert one == other and type(one) is type(other), f"got {one!r}, expected {other!r}"
            continue
        margin = 0.0
        if other.is_floating_point() or other.is_complex():
            finite = other[other.isfinite()].abs()
            largest = float(finite.max()) if finite.numel() else 0.0
            margin = largest * (_TOLERANCES.get(other.dtype, 1e-4) if tolerance is None else tolerance)
        try:
            torch.testing.assert_close(one, other, rtol=0, atol=margin, equal_nan=True)
        except AssertionError as error:
            error.add_note(f"In tensor {number} of {len(theirs)}: {other.dtype}{list(other.shape)}")
            raise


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
    module = as_module(model)
    program = vkcore.compile(module, tuple(args), fallback=fallback, **options)
    reference = reference or copy.deepcopy(module)
    tolerance = tolerance_for(tolerance, options)
    with vkcore.load(container.from_bytes(container.to_bytes(program)), check=True) as loaded, torch.no_grad():
        for inputs in (args, *more_args):
            ours, theirs = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(inputs), tuple(inputs)))
            assert_same(loaded(*ours), reference(*theirs), tolerance)
            assert_same(ours, theirs, tolerance)  # inputs change only as they do in eager
    return program


def assert_matches_over(
    function: Callable[..., Any],
    shapes: Iterable[Sequence[Sequence[int]]],
    dtypes: Iterable[str] = ("float32",),
    **options: Any,
) -> Program:
    """`assert_matches_eager` on seeded random tensors, for each dtype at each list of shapes, one an argument.

    All the cases go into one program, which compiles much faster than one each.
    """
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.randn(tuple(shape), generator=generator).to(dtype)
        low, high = (0, 2) if dtype == torch.bool else (-9 if dtype.is_signed else 0, 10)
        return torch.randint(low, high, tuple(shape), generator=generator).to(dtype)

    cases = [[random(shape, getattr(torch, dtype)) for shape in case] for case, dtype in product(shapes, dtypes)]
    assert cases, "there is no case to compare"
    return assert_matches_eager(lambda cases: [function(*case) for case in cases], (cases,), **options)
