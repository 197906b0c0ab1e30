"""Adapters that PEFT wrote, against the models that PEFT makes of them."""

import copy
import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from vk_llm.commands import generate
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder
from vk_llm.lora import apply_adapter, check_adapter

import vkcore
from vkcore import VkcoreError
from vkcore.plugin import PackedWeight, set_packed_weight
from vkcore.testing import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = [5, 9, 70, 9]
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head", "v_proj"]


@pytest.fixture(autouse=True)
def in_several_chunks(monkeypatch):
    monkeypatch.setattr("vk_llm.lora._CHUNK", 2000)


def bases(kind="qwen2", **fields):
    """A float model whose matrices lie on a 4-bit grid, and the same with those packed."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | fields))
    model, packed, rng = model.eval().requires_grad_(False), {}, np.random.default_rng(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            codes = rng.integers(16, size=weight.shape, dtype=np.uint8)
            packed[weight] = PackedWeight.pack(codes, np.full((len(codes), 1), 1 / 32, np.float16), bits=4, zero=8)
            weight.copy_(torch.from_numpy(packed[weight].dequantize()))
        elif name.endswith("bias"):
            weight.normal_()
    twin = copy.deepcopy(model)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight in packed:
            set_packed_weight(twin.get_submodule(name.removesuffix(".weight")), "weight", packed[weight])
    return model, twin


def train(base, folder, **options):
    """Saves an adapter with random weights, and returns the logits that PEFT gets when it loads that."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    return logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder))


@torch.no_grad()
def logits(model):
    return model(torch.tensor([PROMPT])).logits[0, -1]


def on_the_gpu(model):
    program = compile_decoder(model, context=8, fallback=False)
    with vkcore.load(program) as loaded:
        decoder = Decoder(loaded, context=8, prepare=False)
        list(decoder.generate(PROMPT, 1))
        return torch.tensor(decoder.logits()), program


CASES = {
    "plain": ("qwen2", {}),
    "rslora": ("qwen2", {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["q_proj", "down_proj"]}),
    "patterns": (
        "qwen2",
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 8}, "alpha_pattern": {"0.mlp.up_proj": 1, "v_proj": 20}},
    ),
    "dora": ("qwen2", {"use_dora": True}),
    "biases": ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
    "lora_bias": ("qwen2", {"lora_bias": True}),
    "tied ends": ("qwen2", {"target_modules": ENDS}),
    "tied adapters": ("qwen2", {"target_modules": ENDS, "ensure_weight_tying": True}),
    "scaled embeddings": ("gemma3_text", {"target_modules": ENDS, "use_dora": True}),
    "saved head": ("qwen2", {"modules_to_save": ["lm_head", "norm"]}),
    "saved embeddings": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "saved and tied": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "fan_in_fan_out": ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_an_option_on_float_and_packed_weights(name, tmp_path):
    kind, options = CASES[name]
    plain, packed = bases(kind)
    expected = train(plain, tmp_path, **options)
    assert not torch.allclose(logits(plain), expected, atol=0.01)
    for model in (plain, packed):
        apply_adapter(model, tmp_path)
        assert_same(logits(model), expected)


def without_saved_embeddings(folder):
    path = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load_file(path)
    torch.save({name: x for name, x in tensors.items() if "base_layer" not in name}, folder / "adapter_model.bin")
    path.unlink()


def test_a_packed_base_stays_packed_on_the_gpu(tmp_path):
    plain, packed = bases("gemma3_text", num_hidden_layers=1)
    expected = train(plain, tmp_path, target_modules=[*ENDS, "up_proj"], use_dora=True)
    without_saved_embeddings(tmp_path)
    apply_adapter(packed, tmp_path)
    found, program = on_the_gpu(packed)
    assert_same(found, expected)
    assert "vk.embedding4bit" in program.report.ops and "vkcore.dequantize.default" not in program.report.ops


def test_a_bfloat16_base_keeps_a_small_update(tmp_path):
    plain, _ = bases(num_hidden_layers=1)
    model = copy.deepcopy(plain).to(torch.bfloat16)
    expected = train(copy.deepcopy(model).float(), tmp_path, lora_alpha=0.05, target_modules=["v_proj", "up_proj"])
    apply_adapter(model, tmp_path)
    assert_same(on_the_gpu(model)[0], expected)


def test_the_command(llama, tokenizer, eager_greedy, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VKCORE_CACHE", str(tmp_path / "cache"))
    llama.save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    train(base, tmp_path / "adapter", lora_alpha=20)
    prompt = tokenizer("Hi", return_tensors="pt").input_ids
    tokens = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").generate(prompt, max_new_tokens=6)[0, -6:]
    assert tokens.tolist() != eager_greedy(prompt[0].tolist(), 6)[0]
    generate(str(folder), "Hi", raw=True, max_tokens=6, lora=tmp_path / "adapter")
    assert capsys.readouterr().out == tokenizer.decode(tokens)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(bases()[0], folder := tmp_path_factory.mktemp("adapter"), modules_to_save=["lm_head"])
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def adapter(saved, tmp_path):
    for name, data in saved.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"a_future_option": True}, "a_future_option"),
        ({"r": 5}, "rank 5"),
        ({"use_dora": True}, "magnitude"),
        ({"lora_alpha": "many"}, "does not fit"),
    ],
)
def test_a_config_is_refused_by_name(fields, message, adapter):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(VkcoreError, match=message):
        check_adapter(adapter)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_file(name, adapter):
    check_adapter(adapter)
    (adapter / name).write_bytes((adapter / name).read_bytes()[:-5])
    with pytest.raises(VkcoreError, match="Cannot read"):
        check_adapter(adapter)
    (adapter / name).unlink()
    with pytest.raises(VkcoreError, match="Cannot read"):
        check_adapter(adapter)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 1}, "no linear or embedding layer named model.layers.1"),
        ({"intermediate_size": 32}, "has 32 inputs and 64 outputs, not 96 and 64"),
        ({"vocab_size": 128}, "lm_head.weight has the shape"),
    ],
)
def test_an_adapter_for_another_model(fields, message, adapter):
    model = bases(**fields)[0]
    before = logits(model)
    with pytest.raises(VkcoreError, match=message):
        apply_adapter(model, adapter)
    assert torch.equal(logits(model), before)
