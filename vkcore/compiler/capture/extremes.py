"""Lets tracing see that the smaller of 16 * n and 32 * n is 16 * n, and that of 16 and 16 * n is 16.

Reshaping an expanded tensor compares such strides. PyTorch cannot always tell, and then refuses to keep n dynamic.
Like PyTorch, this takes a size to be positive. small_sizes.py finds out whether the model's code relied on that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
from torch.utils._sympy.functions import Min, MinMaxBase


def _is_at_least(value: Any, number: Any) -> bool:
    factor, term = value.as_coeff_Mul()
    return bool(term.free_symbols and term.is_integer and term.is_positive and factor >= max(number, 0))


@contextmanager
def comparing_multiples() -> Iterator[None]:
    candidates = vars(MinMaxBase)["_find_localzeros"].__func__

    def fewer_candidates(cls: Any, values: Any, **options: Any) -> Any:
        factors: dict[Any, list[Any]] = {}
        for value in candidates(cls, values, **options):
            factor, term = value.as_coeff_Mul()
            factors.setdefault(term, []).append(factor)
        choose = min if cls is Min else max
        kept = {f * term for term, own in factors.items() for f in ([choose(own)] if term.is_nonnegative else own)}
        if cls is Min and (numbers := factors.get(sympy.S.One)):
            kept = {value for value in kept if not _is_at_least(value, min(numbers))}
        return kept

    with mock.patch.object(MinMaxBase, "_find_localzeros", classmethod(fewer_candidates)):
        yield
