"""Transformers' mixtures of experts, shrunk: routers, layers in each exportable form, and whole decoders."""

import pytest
import torch
import transformers
from torch.export import Dim
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore
from vkcore.testing import assert_matches_eager, assert_same

GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 0}
FIELDS = {
    "qwen3_moe": {"num_experts": 300, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": 5, "shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 6, "swiglu_limit": 1.0},
    "glm4_moe": GROUPS,
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy", "num_key_value_heads": 2},
}


def shrunk(kind, implementation=None):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    sizes |= {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | FIELDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, tensor in model.state_dict().items():
        if ".mlp." in name:
            tensor.normal_(std=0.15)
    return model.eval().requires_grad_(False)


def check_layer(layer, dtype=torch.float32):
    x, *more = (torch.randn(1, tokens, 64).to(dtype) for tokens in (5, 1, 40))
    shapes = ({1: Dim("tokens", max=40)},)
    return assert_matches_eager(layer, (x,), more_args=[(x,) for x in more], dynamic_shapes=shapes)


@pytest.mark.parametrize("kind", FIELDS)
def test_routing_is_one_op(kind):
    ops = check_layer(shrunk(kind, "batched_mm").model.layers[0].mlp).report.ops
    assert (ops["vk.route"], ops["vk.expert_linear"]) == (1, 2)
    assert not {"aten.topk.default", "aten._softmax.default", "aten.sum.dim_IntList", "aten.gather.default"} & set(ops)


def test_the_form_that_transformers_exports_by_default():
    assert check_layer(shrunk("gpt_oss", "grouped_mm").model.layers[0].mlp).report.ops["vk.expert_linear"] == 2


def test_equal_scores_and_nan_still_give_distinct_experts():
    class Router(torch.nn.Module):
        def forward(self, logits):
            weights, chosen = logits.topk(3)
            return weights, chosen, torch.bmm(stack[chosen.flatten()], weights.reshape(-1, 1, 1).expand(-1, 32, 1))

    stack, nan, inf = torch.randn(5, 2, 32), torch.nan, torch.inf
    logits = torch.tensor([[0.0, -0.0, 0, 0, 0], [1, nan, -inf, inf, 2], [-inf, -inf, -2, -inf, -1]])
    program = vkcore.compile(Router(), (logits,), fallback=False)
    with vkcore.load(program) as model:
        weights, chosen, _ = model(logits)
    assert program.report.ops["vk.route"] == 1
    assert chosen.tolist() == [[0, 1, 2], [1, 3, 4], [4, 2, 0]]
    assert_same(weights, logits.gather(1, chosen))


@pytest.mark.parametrize(("kind", "quantize"), [("mixtral", "int4"), ("gpt_oss", None)])
def test_a_decoder(kind, quantize):
    model, ids = shrunk(kind), torch.randint(3, 96, (1, 19))
    for name, weight in model.named_parameters():
        if quantize and weight.ndim > 1 and not name.endswith("mlp.gate.weight"):  # Four bits hold these exactly.
            weight.copy_(torch.randint(-7, 8, weight.shape) / 64)[..., ::32] = -8 / 64
    program = compile_decoder(model, context=32, fallback=False, quantize=quantize)
    assert program.report.partitions == 1
    assert (program.report.ops["vk.route"], program.report.ops["vk.expert_linear"]) == (1, 2)
    with vkcore.load(program) as loaded:
        steps = Decoder(loaded, context=32)
        for start, end in ((0, 17), (17, 18), (18, 19)):
            list(steps.generate(ids[0, start:end].tolist(), 1, position=start))
            assert_same(torch.as_tensor(steps.logits()), model(ids[:, :end], use_cache=False).logits[0, -1], 1e-3)
