"""assert_same fails for another nesting, and in its elementwise mode for an error in a small element."""

import dataclasses
from collections import OrderedDict, namedtuple

import pytest
import torch

from vkcore import VkcoreError
from vkcore.runtime.arguments import Record
from vkcore.testing import assert_matches_eager, assert_matches_over, assert_same

X, Y = torch.ones(2), torch.zeros(2)
Pair, Swapped = namedtuple("Pair", "a b"), namedtuple("Swapped", "b a")


@dataclasses.dataclass
class Output:
    a: torch.Tensor
    b: torch.Tensor | None = None


torch.export.register_dataclass(Output, serialized_type_name="test_comparison.Output")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"loss": X}, [[X]]),
        (X, (X,)),
        ((X, Y), [X, Y]),
        (((X,), Y), (X, (Y,))),
        ((X, ()), (X,)),
        ((X, None), (X,)),
        ({"a": X}, {"b": X}),
        ({"a": X, "b": Y}, {"b": X, "a": Y}),
        (Pair(X, X), Swapped(X, X)),
        (Pair(X, Y), (X, Y)),
        (Output(X), {"a": X}),
        (Output(X), Output(X, Y)),
        (Record(b=X), Output(X)),
        (Record(a=X, b=Y), Pair(X, Y)),
        (1.0, torch.tensor(1.0)),
    ],
)
def test_another_nesting_fails_either_way_round(one, other):
    for actual, expected in ((one, other), (other, one)):
        with pytest.raises(AssertionError, match="result"):
            assert_same(actual, expected)


def test_a_stand_in_passes_for_the_class_that_it_stands_for():
    assert_same(Record(a=X), Output(X))
    assert_same(namedtuple("Other", "a b")(X, Y), Pair(X, Y))
    assert_same({"b": Y, "a": X}, OrderedDict(a=X, b=Y))
    assert_matches_eager(lambda x: [x.max(0), Pair(x + 1, None), Output(-x), {"n": 3}], (torch.randn(3, 2),))


def test_a_large_element_hides_an_error_unless_the_comparison_is_elementwise():
    expected, wrong = torch.tensor([1e6, 1.0, 2.0]), torch.tensor([1e6, 1.0, 2.5])
    assert_same(wrong, expected)
    with pytest.raises(AssertionError, match=r"index \(2,\)"):
        assert_same(wrong, expected, elementwise=True)
    assert_same(expected * (1 + 5e-5), expected, elementwise=True)


def test_atol_is_the_room_for_a_sum_that_cancels():
    expected, noisy = torch.tensor([3.0, -2.0, 1e-7]), torch.tensor([3.0, -2.0, 3e-7])
    assert_same(noisy, expected, elementwise=True)
    with pytest.raises(AssertionError):
        assert_same(noisy, expected, elementwise=True, atol=0)
    with pytest.raises(VkcoreError, match="elementwise=True"):
        assert_same(noisy, expected, atol=0)


def test_the_mode_reaches_the_comparisons_of_programs():
    def reference(cases):
        return [(8 * x).exp() + 1e-3 for (x,) in cases]

    assert_matches_over(lambda x: (8 * x).exp(), [[(99,)]], reference=reference)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_over(lambda x: (8 * x).exp(), [[(99,)]], reference=reference, elementwise=True)
