"""Each of the kit's assertions passes for a sound plugin and fails for a planted fault."""

import sys
from types import SimpleNamespace

import pytest
import torch

from vkcore import testing
from vkcore.plugin import Decomposition, OpImpl, Pass, Pattern, ResizeFn, hookimpl

HOOKS = {
    Decomposition: "vk_partition_support",
    Pattern: "vk_pattern",
    Pass: "vk_pass",
    OpImpl: "vk_op_impl",
    ResizeFn: "vk_resize_fn",
}


def planted(*records):
    def hook(kind):
        return hookimpl(lambda: [record for record in records if isinstance(record, kind)])

    plugin = SimpleNamespace(**{name: hook(kind) for kind, name in HOOKS.items()})
    return testing.isolated_registry("vk-aten", "vk-prepack", "vk-fusion", extra={"planted": plugin})


def copying(op, **fields):
    """A kernel that is right only for an op that does nothing."""
    return OpImpl(op, lambda call, x: call.copy(x, call.output()), priority=99, **fields)


def round_trip(x):
    return x.flip(0).neg().flip(0).neg()


FUSED = Pattern("trip", round_trip, [(3, 4)], "planted.copy"), copying("planted.copy")


def test_fires_and_does_not_fire():
    args = (torch.randn(3, 3),)
    with planted(*FUSED, ResizeFn("planted.copy", lambda x: x.shape)):
        testing.assert_fires("planted", round_trip, args, times=1)
        with pytest.raises(AssertionError, match="made 1 rewrites, not 0"):
            testing.assert_does_not_fire("planted", round_trip, args)
        with pytest.raises(AssertionError, match=r"planted:trip .* expected 0 as an argument of aten.flip.*found 1"):
            testing.assert_fires("planted", lambda x: x.flip(1).neg().flip(0).neg(), args)
        with pytest.raises(AssertionError, match="not among the enabled"):
            testing.assert_does_not_fire("plantd", lambda x: x + 1, args)


def test_comparison_reaches_every_dtype():
    with planted(copying("aten.neg.default", dtypes={"int32"})):
        testing.assert_matches_over(torch.neg, [[(5,)], [(2, 3)]], ["float32", "uint8"])
        with pytest.raises(AssertionError, match=r"int32\[5\]"):
            testing.assert_matches_over(torch.neg, [[(5,)]], ["float32", "int32"])


@pytest.mark.parametrize(
    ("resize", "fault"),
    [(lambda x, y: (x.shape[0], 2), r"gives \[\(2, 2\)\], not"), (lambda x, y: (2, y.shape[1]), "PyTorch refuses")],
)
def test_resize_check_catches_a_wrong_shape_and_a_missing_refusal(resize, fault):
    cases = [(torch.ones(2, 3), torch.ones(3, 4)), (torch.ones(2, 3), torch.ones(5, 4))]
    testing.assert_resizes("aten.mm.default", torch.mm, cases)
    with planted(ResizeFn("planted.mm", resize)), pytest.raises(AssertionError, match=fault):
        testing.assert_resizes("planted.mm", torch.mm, cases)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)]
        self.layers = torch.nn.Sequential(*layers)
        self.register_buffer("last", torch.zeros(8))

    def forward(self, x):
        self.last.copy_(x[0].cos())
        return self.layers(x) * x.shape[0]


def departure(**options):
    shapes = [{0: torch.export.Dim("n")}]
    return testing.first_departure(Stateful(), (4 * torch.randn(3, 8),), dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_departure_in_a_sound_program(precision):
    assert departure(precision=precision) is None


@pytest.mark.parametrize(("op", "scope"), [("aten.tanh.default", "layers.3"), ("aten.cos.default", "")])
def test_departure_names_a_wrong_kernel_that_feeds_a_result_or_a_buffer(op, scope):
    with planted(copying(op)):
        found = departure()
    assert (found.op, found.plugin, found.scope) == (op, "planted", scope)
    assert "Greatest absolute difference" in str(found)


def test_departure_names_the_op_that_a_wrong_pass_dropped():
    def drop_tanh(graph, context):
        (node,) = graph.find("aten.tanh.default")
        graph.replace(node.output, node["self"])
        return 1

    with planted(Pass("drop", drop_tanh)):
        found = departure()
    assert (found.op, found.source_op) == ("aten.linear.default", "aten.tanh.default")


def test_departure_sees_a_wrong_decomposition():
    with planted(Decomposition("aten.linalg_cross.default", lambda a, b, dim=-1: a * b)):
        found = testing.first_departure(lambda a, b: torch.linalg.cross(a, b), (torch.randn(3), torch.randn(3)))
    assert "before any pass" in str(found)


def test_departure_passes_over_a_difference_that_reaches_no_result():
    with planted(copying("aten.cos.default"), copying("aten.tanh.default")):
        found = testing.first_departure(lambda x: (x.cos() > -99, x.tanh()), (torch.randn(8),))
    assert found.op == "aten.tanh.default"


CARELESS = """
import torch
import pytest
from vkcore.runtime import model
from vkcore.plugin import OpImpl, hookimpl

@hookimpl
def vk_op_impl():
    yield OpImpl("aten.relu.default", print, priority=1)
"""


def test_contract_lists_every_fault(install, monkeypatch):
    package = install("vk-careless", CARELESS, "[vkcore]\nvk-careless = vk_careless", requires=())
    (package / "a.comp").write_text("#version 460\n")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=":")
    try:
        with pytest.raises(AssertionError) as failure:
            testing.assert_valid_plugin("vk-careless")
    finally:
        sys.modules.pop("vk_careless", None)
    for fault in (
        "does not state VKCORE_API",
        "vkcore is not among",
        "loading it imports torch",
        "no enabled plugin gives its resize function",
        "imports pytest",
        "vkcore.runtime.model, which is private",
        "py.typed",
        "SPIR-V of a.comp",
    ):
        assert fault in str(failure.value)
    with pytest.raises(AssertionError, match="not installed"):
        testing.assert_valid_plugin("vk-absent")
