"""Stock Transformers decoders from small random configs, with a KV cache."""

import copy

import pytest
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore
from vkcore.testing import assert_same

LAYERS, CONTEXT, CHUNK, VOCABULARY = 2, 48, 16, 160
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 6}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
SCALED_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MAIN = {
    "llama": {"rope_parameters": SCALED_ROPE, "tie_word_embeddings": True, **GROUPED},
    "qwen2": GROUPED,
    "qwen3": {"head_dim": 32, **GROUPED},
    "mistral": GROUPED | WINDOW,
    "gemma2": {"head_dim": 32, "attn_logit_softcapping": 2.0, "attn_implementation": "eager", **GROUPED, **BOTH_KINDS},
    "phi3": {"partial_rotary_factor": 0.75, **GROUPED},
    "gpt_neox": {},
}
FURTHER = {
    "cohere": GROUPED,
    "codegen": {"rotary_dim": 8},
    "falcon": {},
    "gemma": {"head_dim": 16, "num_key_value_heads": 1},
    "gemma3_text": {"head_dim": 32, **GROUPED, **BOTH_KINDS},
    "glm": {"head_dim": 16, **GROUPED},
    "gptj": {"rotary_dim": 8},
    "granite": {"attention_multiplier": 0.3, "residual_multiplier": 0.5, "logits_scaling": 2.0, **GROUPED},
    "helium": {"head_dim": 16, **GROUPED},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": GROUPED,
    "phi": {},
    "smollm3": GROUPED,
    "stablelm": GROUPED,
    "starcoder2": GROUPED | WINDOW,
}
WITHOUT_ROPE = {"gpt2": {}, "gpt_bigcode": {}, "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64}}
ARCHITECTURES = MAIN | FURTHER | WITHOUT_ROPE
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def make_model(kind):
    fields = SIZES | copy.deepcopy(ARCHITECTURES[kind])
    attention = fields.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as ones and zeros, which would hide their misuse
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def assert_fused(report, ropes):
    assert (report.partitions, report.cpu_ops) == (1, {})
    assert report.rewrites.get("vk-rope", 0) == ropes
    assert report.ops.get("vk.attention", 0) + report.ops.get("vk.cached_attention", 0) == LAYERS


def cases():
    for kind in ARCHITECTURES:
        for precision in TOLERANCES:
            is_quick = kind == "llama" or (kind in ("gemma2", "gpt_neox") and precision == "fp32")
            yield pytest.param(kind, precision, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("kind, precision", list(cases()))
def test_prefill_then_decode(kind, precision):
    model = make_model(kind)
    program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, precision=precision, fallback=False)
    ids = torch.randint(3, VOCABULARY, (CHUNK + 3,)).tolist()
    with vkcore.load(program) as loaded, torch.no_grad():
        decoder, position = Decoder(loaded, context=CONTEXT, chunk=CHUNK), 0
        for count in (1, 3):  # the prompt's logits, then those of decode steps
            tokens = list(decoder.generate(ids[position:], count, position=position))
            position = len(ids)
            ids += tokens
            expected = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0, -1]
            assert_same(torch.from_numpy(decoder.logits()), expected, TOLERANCES[precision])
            assert tokens[-1] == decoder.logits().argmax()
    assert_fused(program.report, 0 if kind in WITHOUT_ROPE else 2 * LAYERS)


@pytest.mark.parametrize("strict", [False, True])
def test_a_llama_that_the_user_exported(strict):
    model = make_model("llama")
    reference = copy.deepcopy(model)
    sizes = {"batch_size": 1, "max_cache_len": CONTEXT}
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=sizes
    )
    ids = torch.randint(VOCABULARY, (1, 12))
    length = torch.export.Dim("length", max=CHUNK)
    exported = TorchExportableModuleForDecoderOnlyLM(model, **sizes).export(
        input_ids=ids[:, :3],
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=strict,
    )
    program = vkcore.compile(exported, fallback=False)
    with vkcore.load(program) as loaded, torch.no_grad():
        expected = reference(ids).logits
        for start, end in [(0, 9), (9, 10), (10, 11), (11, 12)]:
            logits = loaded(input_ids=ids[:, start:end], cache_position=torch.arange(start, end))
            assert_same(logits, expected[:, start:end])
    assert_fused(program.report, 2 * LAYERS)
