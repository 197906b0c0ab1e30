"""A third party's op: its arguments' names, its traits, and rewrites that its resize function refuses."""

import os
from types import SimpleNamespace

import pytest
import torch

import vkcore
from vkcore import VkcoreError
from vkcore.plugin import Expr, Node, OpImpl, OpSchema, Pass, Pattern, ResizeFn, Trait, hookimpl
from vkcore.registry import selection
from vkcore.testing import assert_does_not_fire, assert_fires, assert_matches_eager, isolated_registry, module_of

WAVE, RESHAPE = "third.wave", "third_party.flatten.default"
HOOKS = {"vk_pattern": Pattern, "vk_pass": Pass, "vk_op_impl": OpImpl | OpSchema, "vk_resize_fn": ResizeFn}


def plugin(*records):
    def hook(kinds):
        return hookimpl(lambda: [record for record in records if isinstance(record, kinds)])

    return SimpleNamespace(**{name: hook(kinds) for name, kinds in HOOKS.items()})


def registry_of(**plugins):
    with isolated_registry(extra=plugins):
        return selection.for_compile(None, ())


def test_an_implementation_may_use_the_names_that_another_plugin_declares():
    fields = {"packs": {"w": abs}, "live_ints": ["n"], "half_args": ["x", "epilogue"], "feature_args": ["w", 2]}
    kernel = plugin(OpImpl(WAVE, print, **fields), ResizeFn(WAVE, print))
    ((_, impl),) = registry_of(a=kernel, b=plugin(OpSchema(WAVE, ["x", "w", "n"]))).impls[WAVE]
    assert (impl.packs, impl.live_ints, impl.half_args, impl.feature_args) == ({1: abs}, (2,), (0, "epilogue"), (1, 2))
    with pytest.raises(VkcoreError, match=r"Plugin a .* no argument named 'w'"):
        registry_of(a=kernel, b=plugin(OpSchema(WAVE, ["x", "weight", "n"])))


def test_two_schemas_of_one_op_must_agree():
    one = plugin(OpSchema(WAVE, ["x"]))
    assert not registry_of(a=one, b=plugin(OpSchema(WAVE, ("x",)))).ops_with(Trait.PREFERS_MATRIX)
    for other in (OpSchema(WAVE, ["y"]), OpSchema(WAVE, ["x"], traits=[Trait.RESHAPE])):
        with pytest.raises(VkcoreError, match=r"a and b give third\.wave different"):
            registry_of(a=one, b=plugin(other))


@pytest.mark.parametrize(("first", "second"), [(1, 2), (1, True), (None, 0), ([1], [2])])
def test_one_option_with_two_defaults_is_refused(first, second):
    def declaring(name, default):
        return plugin(Pass(name, print, options={"level": default}))

    assert registry_of(a=declaring("p", first), b=declaring("q", first)).options == {"level": first}
    with pytest.raises(VkcoreError, match="a and b both declare the option level"):
        registry_of(a=declaring("p", first), b=declaring("q", second))


NAMED = """
from vkcore.plugin import Expr, OpImpl, OpSchema, Pattern, ResizeFn, hookimpl

def scale(call, x, factor):
    return call.elementwise((Expr.input(0) * factor).steps(), [x])

@hookimpl
def vk_pattern():
    yield Pattern("scale", lambda x, factor: x.neg().neg() * factor, [(2,), 0.137], "named.scale")

@hookimpl
def vk_op_impl():
    yield OpSchema("named.scale", ["x", "factor"])
    yield OpImpl("named.scale", scale, accepts=lambda node: None if node["factor"] == 3 else "no", half_args=["x"])
    yield OpImpl("aten.leaky_relu.default", lambda call, x, slope: scale(call, x, 1), priority=1,
                 accepts=lambda node: None if node["negative_slope"] == 1 else "no")

@hookimpl
def vk_resize_fn():
    yield ResizeFn("named.scale", lambda x, factor: x.shape)
    yield ResizeFn("aten.leaky_relu.default", lambda x, slope: x.shape)
"""


def test_names_work_at_load_without_torch(install, python, tmp_path, monkeypatch):
    package = install("vk-named", NAMED, "[vkcore]\nvk-named = vk_named")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    module = module_of(lambda x: torch.nn.functional.leaky_relu(x.neg().neg() * 3.0, 1.0))
    vkcore.compile(module, (torch.ones(2, 1),), plugins=["vk-named"], fallback=False).save(tmp_path / "m.vkp")
    script = "print(vkcore.load(sys.argv[1])(SCALE).tolist(), 'torch' in sys.modules)"
    assert python(script, tmp_path / "m.vkp") == "[[3.0], [3.0]] False\n"


def wave(x, y):
    return x.sin() * y


def same_shapes(x, y):
    if x.shape != y.shape:
        raise ValueError("the shapes differ")
    return x.shape


def build_wave(call, x, y):
    return call.elementwise((Expr.of("sin", Expr.input(0)) * Expr.input(1)).steps(), [x, y])


def asking(ask):
    def run(graph, context):
        count = 0
        for node in graph.find("aten.mul.Tensor"):
            args = node["self"].producer["self"], node["other"]
            if ask(context, Node(WAVE, args, node.outputs)):
                graph.edit(node, op=WAVE, args=args)
                count += 1
        return count

    return Pass("wave", run)


@pytest.mark.parametrize(
    "rewrite",
    [
        Pattern("wave", wave, [(2, 8), (2, 8)], WAVE),
        asking(lambda context, node: context.impl(node)),
        asking(lambda context, node: not context.refusal(node)),
    ],
    ids=["pattern", "impl", "refusal"],
)
def test_a_rewrite_that_the_resize_function_refuses_is_left_alone(rewrite):
    picky = plugin(rewrite, OpImpl(WAVE, build_wave), ResizeFn(WAVE, same_shapes))
    with isolated_registry("vk-aten", extra={"picky": picky}):
        assert_fires("picky", wave, (torch.randn(2, 8), torch.randn(2, 8)), fallback=False)
        program = assert_does_not_fire("picky", wave, (torch.randn(2, 8), torch.randn(8)), fallback=False)
    if isinstance(rewrite, Pattern):
        assert "the shapes differ" in program.report.near_misses["picky:wave"]


@torch.library.custom_op("third_party::flatten", mutates_args=())
def flatten(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return x.reshape(shape).clone()


flatten.register_fake(lambda x, shape: x.new_empty(shape))


def reshaper(traits, **fields):
    return plugin(
        OpSchema(RESHAPE, ["x", "shape"], traits=traits),
        OpImpl(RESHAPE, lambda call, x, shape: call.reshape(x, shape), is_view=True, **fields),
        ResizeFn(RESHAPE, lambda x, shape: shape),
    )


MATRIX = torch.randn(8, 5)


def attention(q, k):
    k = flatten(flatten(k, [1, 2, 1, 5, 8]).expand(1, 2, 2, 5, 8), [1, 4, 5, 8])
    return torch.nn.functional.scaled_dot_product_attention(q, k, k)


def rotation(x, cos, sin):
    first, second = flatten(x, [2, 3, 4, 2]).unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2)


@pytest.mark.parametrize(
    ("function", "shapes", "needless"),
    [
        pytest.param(lambda x: flatten(x, [2, 3]).sin(), [(2, 3)], RESHAPE, id="an identity is dropped"),
        pytest.param(rotation, [(2, 3, 8), (3, 4), (3, 4)], "aten.cat.default", id="a pattern matches through it"),
        pytest.param(lambda x: flatten(flatten(x, [6, 8]) @ MATRIX, [2, 3, 5]), [(2, 3, 8)], RESHAPE, id="linear"),
        pytest.param(lambda x, w: flatten(x @ w, [15]).relu(), [(3, 8), (8, 5)], "aten.relu.default", id="epilogue"),
        pytest.param(attention, [(1, 4, 5, 8), (1, 2, 5, 8)], "aten.expand.default", id="grouped heads"),
    ],
)
def test_a_declared_reshape_is_seen_through(function, shapes, needless):
    args = [torch.randn(shape) for shape in shapes]
    for traits in ([Trait.RESHAPE], []):
        with isolated_registry("vk-aten", "vk-attention", "vk-fusion", "vk-rope", extra={"third": reshaper(traits)}):
            assert (needless in assert_matches_eager(function, args).report.ops) == (not traits)


def test_a_cast_is_not_fused_past_a_reshape_that_cannot_take_its_dtype():
    only_float32 = reshaper([Trait.RESHAPE], dtypes={"float32"})
    with isolated_registry("vk-asserts", "vk-aten", "vk-fusion", extra={"third": only_float32}):
        assert_matches_eager(lambda x, w: flatten(x @ w, [15]).half(), (torch.randn(3, 8), torch.randn(8, 5)))
