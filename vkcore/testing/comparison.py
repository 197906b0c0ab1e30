"""Comparison with eager PyTorch."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.utils import _pytree as pytree

import vkcore
from vkcore.errors import VkcoreError
from vkcore.program import container
from vkcore.program.program import Program
from vkcore.testing.nesting import paired_leaves
from vkcore.testing.staleness import require_current_shaders, require_current_shaders_once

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


def assert_same(
    actual: Any, expected: Any, tolerance: float | None = None, *, elementwise: bool = False, atol: float | None = None
) -> None:
    """Check that two results have the same nesting, shapes and dtypes, equal integers, and close floats.

    By default a float may be off by `tolerance` times the largest finite magnitude in its tensor. That suits whole
    models, but one large element hides errors in all the small ones.

    With `elementwise`, which suits kernels, a float may be off by `tolerance` times its own magnitude, plus `atol`.
    A sum can cancel to nearly zero, so `atol` defaults to `tolerance` times the tensor's median nonzero magnitude.
    Pass a smaller one, or 0, for an op that does not add.
    """
    require_current_shaders_once()
    if atol is not None and not elementwise:
        raise VkcoreError("atol= applies only to an elementwise comparison. Pass elementwise=True too.")
    for path, one, other in paired_leaves(actual, expected):
        if not isinstance(other, torch.Tensor):
            assert type(one) is type(other) and one == other, f"{path} is {one!r}, but should be {other!r}"
            continue
        assert isinstance(one, torch.Tensor), f"{path} is a {type(one).__name__}, but should be a tensor"
        relative, absolute = _margins(other, tolerance, elementwise, atol)
        try:
            torch.testing.assert_close(one, other, rtol=relative, atol=absolute, equal_nan=True)
        except AssertionError as error:
            error.add_note(f"In {path}: {other.dtype}{list(other.shape)}")
            raise


def _margins(expected: Any, tolerance: float | None, elementwise: bool, atol: float | None) -> tuple[float, float]:
    """The relative and the absolute error that each element of the tensor `expected` may have."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0, 0.0
    tolerance = _TOLERANCES.get(expected.dtype, 1e-4) if tolerance is None else tolerance
    sizes = expected.detach()[expected.isfinite() & (expected != 0)].abs()
    if not elementwise:
        return 0.0, tolerance * float(sizes.max()) if sizes.numel() else 0.0
    if atol is None:
        atol = tolerance * float(sizes.median()) if sizes.numel() else 0.0
    # Numbers below the smallest normal one have few digits, and a GPU may flush them to zero.
    return tolerance, max(atol, torch.finfo(expected.dtype).tiny if tolerance else 0.0)


def assert_matches_eager(
    model: torch.nn.Module | Callable[..., Any],
    args: Sequence[Any],
    *,
    more_args: Iterable[Sequence[Any]] = (),
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    elementwise: bool = False,
    atol: float | None = None,
    fallback: bool = False,
    **options: Any,
) -> Program:
    """Compile at `args`, save and load, and compare with eager at `args` and then at each of `more_args`.

    It runs in the checking mode, and by default no op may fall back. `reference` stands in for the model where they
    should differ, as with quantized weights. `tolerance`, `elementwise` and `atol` go to `assert_same`, and `options`
    go to `vkcore.compile`. Returns the program, for its report.
    """
    require_current_shaders()
    module = as_module(model)
    program = vkcore.compile(module, tuple(args), fallback=fallback, **options)
    reference = reference or copy.deepcopy(module)
    compare = partial(assert_same, tolerance=tolerance_for(tolerance, options), elementwise=elementwise, atol=atol)
    with vkcore.load(container.from_bytes(container.to_bytes(program)), check=True) as loaded, torch.no_grad():
        for inputs in (args, *more_args):
            ours, theirs = pytree.tree_map_only(torch.Tensor, torch.clone, (tuple(inputs), tuple(inputs)))
            compare(loaded(*ours), reference(*theirs))
            compare(ours, theirs)  # The inputs must change only as they do in eager.
    return program


def assert_matches_over(
    function: Callable[..., Any],
    shapes: Iterable[Sequence[Sequence[int]]],
    dtypes: Iterable[str] = ("float32",),
    **options: Any,
) -> Program:
    """`assert_matches_eager` on seeded random tensors, for each dtype at each item of `shapes`.

    An item holds one shape for each argument. All the cases go into one program, because that compiles much faster
    than a program for each.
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
