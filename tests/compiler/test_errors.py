"""A model that cannot be traced is refused with the user's own line and a cure, and nothing else is printed."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore import VkcoreError
from vkcore.testing import module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
X = torch.ones(4, 3)


def branch_on_data(x):
    return x + 1 if x.sum() > 0 else x


def length_from_data(x):
    return x[: int(x.sum())]


def leave_pytorch(x):
    return torch.from_numpy(x.numpy())


def wrong_shapes(x):
    return x @ x


def fix_the_batch(x):
    return x.sin() + torch.ones(4, 3)


def loop_over_the_batch(x):
    return sum(x[row] for row in range(x.shape[0]))


def drop(x):
    return nn.functional.dropout(x, 0.5)


def line_in(function):
    return re.escape(f"test_errors.py:{function.__code__.co_firstlineno + 1} (`return ")


@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (branch_on_data, "torch.where or torch.cond"),
        (length_from_data, "keep it a tensor"),
        (leave_pytorch, "custom_op"),
        (wrong_shapes, "same reduction dim.*runs on these examples"),
        (fix_the_batch, r"batch .* constant \(4\).*Dim.AUTO"),
        (loop_over_the_batch, r"batch .* constant \(4\).*Dim.AUTO"),
    ],
)
def test_the_line_that_stops_tracing_is_named(function, cure, capfd):
    with pytest.raises(VkcoreError, match=f"{line_in(function)}.*{cure}") as refusal:
        vkcore.compile(module_of(function), (X,), dynamic_shapes=({0: Dim("batch")},) if "batch" in cure else None)
    assert "\n" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_pytorch_logs_nothing_about_a_refused_model(python, tmp_path):
    output = python(
        """
        os.dup2(1, 2)
        import torch
        from vkcore.testing import module_of
        for function in (lambda x: x @ x, lambda x: x if x.sum() > 0 else -x):
            try:
                vkcore.compile(module_of(function), (torch.ones(4, 3),))
            except vkcore.VkcoreError as error:
                print("script.py" in str(error))
        """
    )
    assert output.split() == ["True", "True"]


@pytest.mark.parametrize("shapes", [True, Dim.AUTO, {0: Dim.AUTO}], ids=["true", "dim", "axes"])
def test_dynamic_shapes_that_name_no_input(shapes):
    with pytest.raises(VkcoreError, match=r"test_errors.py:\d+.*dynamic_shapes=\(\{0: torch.export.Dim.AUTO\},\)"):
        vkcore.compile(nn.ReLU(), (X,), dynamic_shapes=shapes)


@pytest.mark.parametrize("dim", [Dim("batch"), Dim.DYNAMIC], ids=["named", "dynamic"])
def test_a_dynamic_batch_with_an_example_of_one(dim):
    with pytest.raises(VkcoreError, match=r"test_errors.py:\d+.*example in which that size is at least 2"):
        vkcore.compile(nn.ReLU(), (X[:1],), dynamic_shapes=({0: dim},))


def test_an_automatic_batch_with_an_example_of_one_is_noted():
    (note,) = vkcore.compile(nn.ReLU(), (X[:1],), dynamic_shapes=({0: Dim.AUTO},)).report.notes
    assert "shape[0] is 0 or 1 in the example" in note


def test_dropout_without_eval():
    with pytest.raises(VkcoreError, match=rf"{line_in(drop)}.*eval\(\)"):
        vkcore.compile(module_of(drop), (X,), fallback=False)
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    assert "eval()" in str(vkcore.compile(model, (X,)).report)
    assert not vkcore.compile(model.eval(), (X,)).report.notes
