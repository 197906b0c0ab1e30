"""What torch.export alone would get wrong without a word: shared examples, state in attributes, tests of sizes."""

import io
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore import VkcoreError
from vkcore.testing import assert_matches_eager, assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
X, Y = torch.arange(8.0).view(4, 2), torch.ones(4, 2)
ANY_ROWS = ({0: Dim.AUTO},)


def module_with(forward, buffers=None, **attributes):
    module = type("Holder", (nn.Module,), {"forward": forward})()
    for name, tensor in (buffers or {}).items():
        module.register_buffer(name, tensor)
    vars(module).update(attributes)
    return module


def test_one_tensor_can_be_the_example_for_several_inputs_and_a_buffer():
    module = module_with(lambda self, a, b, c: a - 2 * b + c * self.table, {"table": X})
    assert_matches_eager(module, (Y, Y, X), more_args=[(X, -X, Y)])


def test_an_export_that_merged_two_inputs_is_refused():
    with pytest.raises(VkcoreError, match="one tensor as both a and b"):
        vkcore.compile(torch.export.export(module_of(lambda a, b: a - b), (X, X)))


def test_what_forward_stores_while_it_is_traced_is_taken_back():
    def forward(self, x):
        self.log.append(x * 2)
        self.seen.add(len(x))
        self.notes.last = x + 1
        self.inner.register_buffer("made", x * 3)
        return x + self.tables.setdefault("steps", torch.arange(2.0))

    module = module_with(forward, log=[], seen=set(), tables={}, notes=SimpleNamespace(last=None))
    module.inner = nn.Module()
    program = vkcore.compile(module, (X,), fallback=False)
    assert (module.log, module.seen, module.tables, module.notes.last) == ([], set(), {}, None)
    assert not module.state_dict() and not module._forward_hooks and not module._forward_pre_hooks
    assert "forward assigns self.notes.last" in str(program.report)
    with vkcore.load(program) as model:
        assert_same(model(X), module(X))


def test_a_tensor_in_a_plain_attribute_is_carried_from_call_to_call():
    def forward(self, x):
        self.total = self.total + x
        return self.total * 2

    module = module_with(forward, total=torch.zeros(4, 2))
    assert not assert_matches_eager(module, (X,), more_args=[(Y,), (X,)]).report.notes
    assert not module.total.any() and not module._buffers


def grow(self, x):
    self.past = torch.cat([self.past, x])
    return self.past.sum(0)


def assign(self, x):
    self.total = x if self.total is None else self.total + x
    return self.total * 2


def nested(self, x):
    self.state = (self.state[0] + x,)
    return self.state[0] * 2


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (module_with(grow, past=torch.zeros(0, 2)), "self.past.*another shape or dtype"),
        (module_with(assign, {"total": X.long()}), "self.total.*another shape or dtype"),
        (module_with(assign, {"total": None}), "creates the buffer total"),
        (module_with(nested, state=(Y,)), r"self.state\[0\].*Make it a buffer"),
        (module_with(lambda self, x: self.a.add_(x) * self.b, {"a": Y, "b": Y[0]}), "a and b share memory"),
    ],
)
def test_state_that_a_program_cannot_keep_is_refused(module, cause):
    with pytest.raises(VkcoreError, match=cause):
        vkcore.compile(module, (X,))


def by_parity(x):
    return x * 2 if x.shape[0] % 2 == 0 and x.shape[0] != 6 else x * 3


@pytest.mark.parametrize("is_saved", [False, True])
def test_sizes_that_would_take_another_branch_are_refused(is_saved):
    if is_saved:
        torch.export.save(
            torch.export.export(module_of(by_parity), (X,), dynamic_shapes=ANY_ROWS), file := io.BytesIO()
        )
        program = vkcore.compile(torch.export.load(io.BytesIO(file.getvalue())))
    else:
        program = vkcore.compile(module_of(by_parity), (X,), dynamic_shapes=ANY_ROWS)
    with vkcore.load(program) as model:
        assert_same(model(X.repeat(2, 1)), X.repeat(2, 1) * 2)
        for rows in (1, 3, 6):
            with pytest.raises(VkcoreError, match="traced for sizes where"):
                model(torch.ones(rows, 2))


@pytest.mark.parametrize("count", [lambda rows: rows // 2, lambda rows: math.ceil(rows / 3)])
def test_sizes_that_would_loop_more_often_are_refused(count):
    module = module_of(lambda x: sum(x[row] for row in range(count(x.shape[0]))))
    with vkcore.load(vkcore.compile(module, (X,), dynamic_shapes=ANY_ROWS)) as model:
        assert_same(model(X), module(X))
        with pytest.raises(VkcoreError, match="traced for sizes where"):
            model(X.repeat(2, 1))


def test_an_integer_that_would_take_another_branch_is_refused():
    module = module_of(lambda x, n: x * n if n > 1 else -x)
    with vkcore.load(vkcore.compile(module, (X, 3), dynamic_shapes=(None, Dim.DYNAMIC))) as model:
        assert_same(model(X, 2), X * 2)
        with pytest.raises(VkcoreError, match="traced for sizes where"):
            model(X, 1)


def test_a_shortcut_for_a_size_of_one_still_runs():
    def forward(self, x):
        self.total += x.sum(0)
        return (x.cumsum(0) if x.shape[0] > 1 else x).squeeze().view(-1, 2) + self.total

    module = module_with(forward, {"total": torch.ones(2)})
    program = assert_matches_eager(module, (X,), more_args=[(X[1:2],)], dynamic_shapes=({0: Dim("rows", min=1)},))
    assert not program.report.notes and module.total.tolist() == [1, 1]


def count_batches(self, x):
    if x.shape[0] > 1:
        self.total += 1
    return x + 1


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x * 2 if x.shape[0] > 1 else x * 3, lambda self, x: x.sum(1).squeeze(), count_batches],
    ids=["result", "shape", "state"],
)
def test_a_size_of_one_is_refused_where_it_makes_a_difference(forward):
    module = module_with(forward, {"total": torch.ones(2)})
    program = vkcore.compile(module, (X * 0,), dynamic_shapes=({0: Dim("rows", min=1)},))
    assert "treats a dynamic size of 1 apart, so that size is refused" in str(program.report)
    with vkcore.load(program) as model:
        with pytest.raises(VkcoreError, match="traced for sizes where"):
            model(X[:1])
        assert_same(model(X[:2]), module(X[:2]))


def test_a_size_that_cannot_be_dynamic_is_explained():
    with pytest.raises(VkcoreError, match=r"rows.*\b4\b"):
        vkcore.compile(module_of(lambda x: x + Y), (X,), dynamic_shapes=({0: Dim("rows")},))


def test_a_lazily_negated_buffer_is_not_taken_for_its_source():
    assert_matches_eager(module_with(lambda self, x: x * self.a + self.b, {"a": X, "b": torch._neg_view(X)}), (X,))
