"""Reusing the work of repeated calls while tracing changes neither a program nor its results."""

import copy
import random
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torch.fx.experimental import proxy_tensor
from vk_llm.export import compile_decoder

import vkcore
from vkcore.compiler.capture import functional
from vkcore.testing import assert_matches_eager, assert_same, module_of

_PLAIN = runpy.run_path(str(Path(__file__).with_name("plain_tracing.py")))
assert_same_program, both_ways, plain_tracing = (
    _PLAIN[n] for n in ("assert_same_program", "both_ways", "plain_tracing")
)
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
X = torch.arange(24.0).view(4, 6)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "opt"])
def test_a_decoder(kind):
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.AutoConfig.for_model(kind, num_key_value_heads=1, **LAYERS, **tokens)
    model = hf.AutoModelForCausalLM.from_config(config).bfloat16().eval()
    assert_same_program(lambda: compile_decoder(model, context=32, chunk=8, quantize="int4", precision="fp16"))


def test_an_encoder_with_two_dynamic_sizes():
    model, ids = hf.BertModel(hf.BertConfig(vocab_size=50, **LAYERS)).eval(), torch.randint(50, (3, 7))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    shapes = dict.fromkeys(inputs, {0: Dim("batch", max=8), 1: Dim("length", max=64)})  # noqa: RUF024
    assert_same_program(lambda: vkcore.compile(model, (), inputs, dynamic_shapes=shapes))


def test_a_convolutional_network():
    model = hf.ResNetModel(hf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[3])).eval()
    assert_same_program(lambda: vkcore.compile(model, (torch.ones(2, 3, 30, 30),)))


@pytest.mark.parametrize(
    "name", ["matmul", "einsum", "chunk", "as_strided", "var_mean", "nn.functional.interpolate.bilinear", "index_put"]
)
def test_an_operator(name):
    assert _PLAIN["compare_operator"](name) == "same"


def test_an_operator_with_nested_results():
    assert_matches_eager(lambda x: tuple(torch.histogramdd(x[:, :2], [2, 3])), (X,), fallback=True)


def test_more_layers_cost_no_more_fake_calls_or_decompositions():
    def counts(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.SiLU(), nn.LayerNorm(6)) for _ in range(layers)))
        with (
            mock.patch.object(proxy_tensor, "proxy_call", wraps=proxy_tensor.proxy_call) as fake_call,
            mock.patch.object(functional, "make_recipe", wraps=functional.make_recipe) as decomposition,
        ):
            vkcore.compile(model, (X,), dynamic_shapes=({0: Dim.AUTO},))
        return fake_call.call_count, decomposition.call_count

    assert counts(2) == counts(8) > (0, 0)
    with plain_tracing():
        assert counts(8) >= (24, 0) and counts(8)[1] == 0


def test_calls_that_differ_only_slightly_are_not_confused():
    def function(x):
        whole = x.long()
        same_shape = [x[:, :4], x[:, 2:], x[:, :4].t(), x[:, :4].contiguous()]
        numbers = [whole + 1, whole + 1.0, whole + True, 1 / (x * 0.0), 1 / (x * -0.0), x.sum(0), x.sum(1)]
        return numbers, [part.reshape(-1) for part in same_shape], x - x, x - (x + 1), x.float(), whole.float()

    assert_matches_eager(function, (X + 1,))


def old_view_sees_a_write(x):
    y = x + 1
    row, column = y[1], y.t()[2]
    y.mul_(2)
    return row, column


def write_through_views(x):
    y = x + 1
    before = y * 1
    y[1:3, ::2] = 7
    y.t()[1].add_(5)
    y.view(2, 2, 6).permute(2, 0, 1)[4].neg_()
    y.narrow(1, 2, 3).unsqueeze(0).mul_(3)
    y.split([1, 3])[1].sub_(1)
    return before, y


def a_copy_is_not_a_view(x):
    y = x + 1
    copies = y.t().reshape(-1), y.t().contiguous(), y.to(torch.int32), y.clone(), y * 1
    views = y.reshape(-1), y.contiguous(), y.float(), y.detach(), nn.functional.dropout(y, training=False)
    y.add_(100)
    return copies, views


def a_write_keeps_dtype_and_strides(x):
    y = x.t().half()
    y.add_(torch.ones(6, 4))
    y.copy_(y.contiguous() * 2)
    y.reshape(-1).zero_()  # this is a copy only if y is still transposed
    return y


def write_to_the_input(x):
    first = x[0] + 0
    x[0] = x[1]
    x.clamp_(max=9)
    return first, x[0]


def the_same_call_on_two_tensors(x):
    one, other = x + 1, x + 1
    one[0].zero_()
    other[0].fill_(3)
    one.unsqueeze_(0)
    return one, other


@pytest.mark.parametrize(
    "function",
    [
        old_view_sees_a_write,
        write_through_views,
        a_copy_is_not_a_view,
        a_write_keeps_dtype_and_strides,
        write_to_the_input,
        the_same_call_on_two_tensors,
    ],
)
def test_writes(function):
    program, _, fell_back = both_ways(lambda: vkcore.compile(module_of(function), (X.clone(),)))
    assert not fell_back
    ours, theirs = X.clone(), X.clone()
    with vkcore.load(program) as model:
        assert_same((model(ours), ours), (function(theirs), theirs))


def test_a_write_that_cannot_be_undone_simply_is_left_to_pytorch():
    def function(x):
        y = x + 1
        y.diagonal().zero_()
        return y

    program, _, fell_back = both_ways(lambda: vkcore.compile(module_of(function), (X,)))
    assert fell_back
    with vkcore.load(program) as model:
        assert_same(model(X), function(X))


def test_a_number_read_again_after_a_write_is_read_anew():
    def function(x, counts):
        _, view = (counts + 1)[0], (both := counts + 1)[0]  # the second of each call is a reused one
        before = view.item()
        both.add_(2)
        return x * before + view.item()

    assert_matches_eager(function, (X, torch.tensor([3, 4])), fallback=True)


def test_a_model_that_looks_at_storage_sees_the_truth():
    def function(x):
        one, other = x + 1, x + 1
        return one[0] * 2, other[0] * (3 if other[0]._base is other else 5)

    assert_matches_eager(function, (X,))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.register_buffer("last", torch.zeros(6))

    def forward(self, x, places, caches):
        for layer, cache in zip(self.layers, caches, strict=True):
            cache.index_copy_(0, places, layer(x))
            x = (x @ cache.t()).softmax(-1) @ cache
        self.last.copy_(x[-1])
        return x


def test_caches_as_inputs_with_a_size_of_their_own():
    def inputs(length, context):
        return torch.randn(length, 6), torch.arange(length), [torch.randn(context, 6) for _ in range(2)]

    module, example = Cached().requires_grad_(False), inputs(3, 9)
    length, context = Dim("length", min=1, max=8), Dim("context", min=2, max=99)
    shapes = ({0: length}, {0: length}, [{0: context}] * 2)
    with vkcore.load(assert_same_program(lambda: vkcore.compile(module, example, dynamic_shapes=shapes))) as model:
        for ours in (inputs(1, 2), inputs(5, 20)):
            theirs = copy.deepcopy(ours)
            assert_same((model(*ours), ours), (module(*theirs), theirs))
            assert_same(torch.as_tensor(model.read_buffer("last")), module.last)


# Each step takes the tensors so far, by two random choices, and gives a new one or writes to one.
STEPS = [
    lambda a, b: a + b.sum(),
    lambda a, b: a.transpose(0, -1),
    lambda a, b: a.reshape(-1),
    lambda a, b: a.contiguous(),
    lambda a, b: a[..., ::2],
    lambda a, b: a[..., -1] if a.dim() > 1 else a[None],
    lambda a, b: a.unsqueeze(1).movedim(1, 0),
    lambda a, b: a.unbind(-1)[0] if a.dim() > 1 else a.clone(),
    lambda a, b: a.add_(b.mean()),
    lambda a, b: a.copy_(a.flip(0)),
    lambda a, b: a.masked_fill_(a > 9, 2),
    lambda a, b: a[..., :1].neg_(),
]


def random_writes(seed):
    def function(x):
        choose, tensors = random.Random(seed).choice, [x, x * 2]
        for _ in range(12):
            tensors.append(choose(STEPS)(choose(tensors), choose(tensors)))
        return [tensor * 1 for tensor in tensors]

    return function


@pytest.mark.parametrize("seed", range(8))
def test_random_views_and_writes(seed):
    function = random_writes(seed)
    shapes = ({0: Dim.AUTO},) if seed % 2 else None
    program = vkcore.compile(module_of(function), (X.clone(),), dynamic_shapes=shapes, plugins=[])
    ours, theirs = X.clone(), X.clone()
    with vkcore.load(program) as model:
        assert_same((model(ours), ours), (function(theirs), theirs))
