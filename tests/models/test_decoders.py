"""Stock Transformers decoders from small random configs, with a KV cache."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM
from vk_linear4bit import dequantized
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder
from vk_llm.kv_cache import CacheLayer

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
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
# Each of these needs something other than the usual treatment of its cache, its positions or its rotary rates.
UNUSUAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "mpt": {},
    "roberta": {"is_decoder": True},
    "llama": {"max_position_embeddings": CONTEXT, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "phi3": {"original_max_position_embeddings": CONTEXT, "rope_parameters": LONG_ROPE},
}
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def make_model(kind, fields=None):
    fields = SIZES | copy.deepcopy(ARCHITECTURES[kind] if fields is None else fields)
    attention = fields.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as ones and zeros, which would hide their misuse
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def assert_decodes(program, model, tolerance):
    """Compares logits after a prompt of two chunks, after decode steps, and after a prompt that fills the context."""
    ids, position = [], 0
    with vkcore.load(program) as loaded:
        decoder = Decoder(loaded, context=CONTEXT, chunk=CHUNK)
        for prompt_end, count in ((CHUNK + 3, 1), (CHUNK + 4, 3), (CONTEXT, 1)):
            ids += torch.randint(3, VOCABULARY, (prompt_end - len(ids),)).tolist()
            ids += decoder.generate(ids[position:], count, position=position)
            position = len(ids) - 1
            expected = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0, -1]
            assert_same(torch.from_numpy(decoder.logits()), expected, tolerance)
            assert ids[-1] == decoder.logits().argmax()


def assert_fused(report, ropes):
    assert (report.partitions, report.cpu_ops) == (1, {})
    assert report.rewrites.get("vk-rope", 0) == ropes
    assert report.ops.get("vk.attention", 0) + report.ops.get("vk.cached_attention", 0) == LAYERS


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_prefill_then_decode(kind, precision):
    model = make_model(kind)
    program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, precision=precision, fallback=False)
    assert_decodes(program, model, TOLERANCES[precision])
    assert_fused(program.report, 0 if kind in WITHOUT_ROPE else 2 * LAYERS)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gemma3_text", "olmo2"])
def test_int4_with_halves(kind):
    """The reference is eager float32 on the weights that the 4-bit codes stand for."""
    model = make_model(kind)
    program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, quantize="int4", precision="fp16", fallback=False)
    with pytest.raises(AssertionError):  # the tolerance is well below the effect of quantizing
        assert_decodes(program, model, 3 * TOLERANCES["fp16"])
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = dequantized(weight)
    assert_decodes(program, model, TOLERANCES["fp16"])
    # Every norm is inside another kernel, but for those of OLMo 2 that span all the heads of Q or of K.
    assert program.report.ops.get("vk.rms_norm", 0) == (2 * LAYERS if kind == "olmo2" else 0)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_models_that_depend_on_a_length(kind):
    model = make_model(kind, UNUSUAL[kind])
    with torch.no_grad():
        model(torch.ones((1, CONTEXT + 5), dtype=torch.int64))  # leaves some models with the rates for long sequences
    assert_decodes(compile_decoder(model, context=CONTEXT, chunk=CHUNK, fallback=False), model, TOLERANCES["fp32"])


@pytest.mark.parametrize("kind, fields", [("mixtral", {}), ("gpt_oss", {"head_dim": 16, **WINDOW})])
def test_a_mixture_of_experts_loads_in_a_new_process(kind, fields, tmp_path):
    model = make_model(kind, {"num_local_experts": 4, "num_experts_per_tok": 2, **GROUPED, **fields})
    attributes = [set(vars(module)) for module in model.modules()]
    program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, fallback=False)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert program.report.ops["vk.cached_attention"] == LAYERS  # gpt-oss has attention sinks
    assert_decodes(program, model, TOLERANCES["fp32"])
    program.save(tmp_path / "model.vkp")
    script = "import sys, vkcore; vkcore.load('model.vkp'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("buffer", ["layers.0.key_cache", f"layers.{LAYERS - 1}.value_cache"])
def test_a_dropped_cache_write_fails_the_comparison(buffer, monkeypatch):
    """One buffer gets its new rows only in a copy. The loosest tolerance in this file must notice."""
    compile_whole = vkcore.compile

    def compile_with_a_fault(step, *args, **options):
        def store(layer, cache, rows):
            return store_in_place(layer, cache.clone() if cache is step.get_buffer(buffer) else cache, rows)

        store_in_place = CacheLayer._store
        monkeypatch.setattr(CacheLayer, "_store", store)
        return compile_whole(step, *args, **options)

    monkeypatch.setattr(vkcore, "compile", compile_with_a_fault)
    model = make_model("llama")
    program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, fallback=False)
    with pytest.raises(AssertionError):
        assert_decodes(program, model, TOLERANCES["fp16"])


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
