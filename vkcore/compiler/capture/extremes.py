"""Lets tracing see that the smaller of 16 * n and 32 * n is 16 * n.

Reshaping an expanded tensor compares such strides. PyTorch 2.11 cannot tell, and then refuses to keep n dynamic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch.utils._sympy.functions import Min, MinMaxBase


@contextmanager
def comparing_multiples() -> Iterator[None]:
    candidates = vars(MinMaxBase)["_find_localzeros"].__func__

    def fewer_candidates(cls: Any, values: Any, **options: Any) -> Any:
        factors: dict[Any, list[Any]] = {}
        for value in candidates(cls, values, **options):
            factor, term = value.as_coeff_Mul()
            factors.setdefault(term, []).append(factor)
        choose = min if cls is Min else max
        return {f * term for term, own in factors.items() for f in ([choose(own)] if term.is_nonnegative else own)}

    with mock.patch.object(MinMaxBase, "_find_localzeros", classmethod(fewer_candidates)):
        yield
