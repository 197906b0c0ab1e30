"""Order, ties and broken plugins."""

import itertools
import types

import pytest
import torch

import vkcore
from vkcore import VkcoreError
from vkcore.plugin import Decomposition, Ephemeral, Expr, OpImpl, Pass, Refusal, ResizeFn, hookimpl
from vkcore.registry import selection
from vkcore.registry.discovery import Plugin
from vkcore.testing import isolated_registry, module_of

NEG, X = "aten.neg.default", torch.ones(2)
EXPORTED = torch.export.export(module_of(lambda x: -x), (X,))


def hooks(**records):
    return types.SimpleNamespace(**{f"vk_{hook}": hookimpl(_giving(items)) for hook, items in records.items()})


def _giving(items):
    return lambda: items


def kernel(factor, **fields):
    """Its results tell which kernel ran."""
    impl = OpImpl(NEG, lambda call, x: call.elementwise((Expr.input(0) * factor).steps(), [x]), **fields)
    return hooks(op_impl=[impl], resize_fn=[ResizeFn(NEG, lambda x: x.shape)])


def idle(name, **fields):
    return Pass(name, lambda graph, context: 0, **fields)


def compile_with(installed, **options):
    with isolated_registry(extra=installed):
        return vkcore.compile(EXPORTED, **options)


def result_with(plugins, **options):
    with isolated_registry(extra=plugins), vkcore.load(vkcore.compile(EXPORTED, **options)) as model:
        return model(X)[0].item()


def test_passes_run_by_phase_then_constraints_then_name_whatever_the_order_of_plugins():
    passes = [idle("a", phase="finalize"), idle("b", after=["d", "absent"]), idle("c"), idle("d", before=["c"])]
    for order in itertools.permutations([*passes, idle("z", phase="simplify")]):
        with isolated_registry(extra={f"p{n}": hooks(**{"pass": [item]}) for n, item in enumerate(order)}):
            assert [item.name for _, item in selection.for_compile(None, ()).passes] == list("zdbca")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (idle("a", after=["b"]), idle("b", after=["a"]), r"cycle: a \(one\), b \(two\)"),
        (idle("a", phase="simplify", after=["b"]), idle("b"), r"cycle: a \(one\), b \(two\)"),
        (idle("a"), idle("a"), "one and two both add a pass a"),
        (idle("a"), idle("b", phase="late"), "Pass b of two has phase 'late'"),
        (idle("a"), Pass("b", lambda *_: 1 // 0), r"Pass b of two failed.*disable=\['two:b'\]"),
    ],
)
def test_faults_of_passes_name_their_plugins(first, second, cause):
    with pytest.raises(VkcoreError, match=cause):
        compile_with({"one": hooks(**{"pass": [first]}), "two": hooks(**{"pass": [second]})})


def test_the_highest_priority_that_accepts_wins():
    plugins = {
        "base": kernel(-1),
        "fast": kernel(-2, priority=1, name="neg"),
        "fussy": kernel(-3, priority=2, accepts=lambda node: "too small"),
        "exotic": kernel(-4, priority=3, requires=lambda features: features.subgroup_size > 64),
    }
    assert result_with(plugins) == -2
    assert result_with(plugins, disable=["fast:neg"]) == result_with(plugins, disable=["Fast"]) == -1
    assert result_with(plugins | {"exotic": kernel(-4, priority=3, requires=lambda features: True)}) == -4


@pytest.mark.parametrize(
    ("plugins", "cause"),
    [
        ({"one": kernel(-1), "two": kernel(-1)}, f"one and two both implement {NEG} at priority 0"),
        ({"one": hooks(op_impl=[OpImpl(NEG, print)])}, "one implements .* no enabled plugin gives its resize function"),
        ({"one": kernel(-1, accepts=lambda node: node.nothing)}, "Plugin one failed on the arguments"),
        ({"one": hooks(partition_support=[Refusal(NEG, lambda node: 1 // 0)])}, "Plugin one failed on the arguments"),
        (
            {name: hooks(partition_support=[Decomposition(NEG, f)]) for name, f in (("one", abs), ("two", print))},
            "one and two both decompose",
        ),
        ({"one": hooks(op_impl=["text"])}, "one is broken.*vk_op_impl returned a str"),
        ({"one": hooks(op_implementation=[])}, "one is broken.*vk_op_implementation"),
        ({"one": types.SimpleNamespace(VKCORE_API=99)}, "one is incompatible: it needs plugin API 99"),
    ],
)
def test_conflicts_and_broken_plugins_are_named(plugins, cause):
    with pytest.raises(VkcoreError, match=cause):
        compile_with(plugins)


@pytest.mark.parametrize(
    ("record", "reason"),
    [(Refusal(NEG, lambda node: "not today"), "two: not today"), (Ephemeral(NEG), "two calls it ephemeral")],
)
def test_refused_and_ephemeral_ops_get_no_kernel(record, reason):
    report = compile_with({"one": kernel(-1), "two": hooks(partition_support=[record])}).report
    assert report.partitions == 0 and reason in report.reasons[NEG][0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"plugins": ["absent"]}, "No such plugin: absent. Installed: one"),
        ({"disable": ["one:absent"]}, "No such feature: one:absent"),
        ({"plugins": "one"}, "takes a list of plugin names"),
        ({"speed": 11}, "Unknown option: speed"),
    ],
)
def test_unknown_names_are_refused(options, cause):
    with pytest.raises(VkcoreError, match=cause):
        compile_with({"one": kernel(-1)}, **options)


def test_a_bad_plugin_stops_only_what_needs_it(monkeypatch):
    good = Plugin("good", "1", [lambda: kernel(-1)])
    bad = [Plugin("broken", "1", [lambda: __import__("no_such_module")]), Plugin("twice", "1", [dict, dict])]
    with selection.only([good, *bad]):
        with pytest.raises(VkcoreError, match=r"(?s)broken is broken.*VKCORE_DISABLE=broken.*twice is duplicate"):
            vkcore.compile(EXPORTED)
        monkeypatch.setenv("VKCORE_DISABLE", "broken")
        program = vkcore.compile(EXPORTED, disable=["twice"])
        monkeypatch.delenv("VKCORE_DISABLE")
        assert vkcore.load(program)(X).tolist() == [-1, -1]


def test_all_absent_plugins_are_listed_before_the_gpu_is_touched(program, monkeypatch):
    monkeypatch.setattr("vkcore.runtime.vulkan.device.open_device", None)
    with isolated_registry(), pytest.raises(VkcoreError, match=r"not installed: .*vk-aten, vk-prepack"):
        vkcore.load(program)
