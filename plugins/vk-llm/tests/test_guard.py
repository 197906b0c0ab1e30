"""The check that runs before a decoder is compiled. It is eager, so these tests need no device."""

import copy

import pytest
import torch
import transformers
from vk_llm import guard, kv_cache
from vk_llm.dynamic_rope import DynamicRope
from vk_llm.errors import ContextTooLong
from vk_llm.export import compile_decoder
from vk_llm.step import Convention

from vkcore import VkcoreError

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LOCAL = {"attention_types": [[["global", "local"], 1]], "window_size": 256}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


def make(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | fields))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    "kind, fields, context, convention",
    [
        ("llama", {}, 2048, Convention(pads=True)),
        ("mistral", {"sliding_window": 100, "num_key_value_heads": 2}, 4096, Convention(pads=True)),
        ("gpt2", {}, 5000, Convention(pads=True)),  # more than it has positions for
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, 64, Convention()),
        ("roberta", {"is_decoder": True}, 64, Convention(gives_positions=False)),
        ("llama", {"max_position_embeddings": 300, "rope_parameters": DYNAMIC}, 300, Convention(pads=True)),
        (
            "llama",
            {"max_position_embeddings": 300, "rope_parameters": DYNAMIC},
            301,
            Convention(pads=True, takes_length=True),
        ),
        ("gpt_neo", LOCAL, 256, Convention(pads=True)),
        ("gpt_neo", LOCAL, 257, Convention(aligns_right=True)),
    ],
)
def test_the_fastest_right_convention_is_chosen(kind, fields, context, convention):
    assert next(guard.verdicts(make(kind, **fields), context)) == guard.Verdict(convention, context, context)


def test_a_verdict_covers_only_the_contexts_that_it_is_right_for():
    assert next(guard.verdicts(make("gpt_neo", **LOCAL), 100, 2048)) == guard.Verdict(Convention(pads=True), 1, 256)
    assert next(guard.verdicts(make("llama"), 100, 2048)) == guard.Verdict(Convention(pads=True), 1, 2048)


def test_rotary_rates_that_cannot_be_followed_limit_the_context(monkeypatch):
    limit = 40
    model = make("phi3", max_position_embeddings=9000, original_max_position_embeddings=limit, rope_parameters=LONG)
    assert next(guard.verdicts(model, limit + 1)).convention.takes_length
    monkeypatch.setattr(DynamicRope, "rates", lambda *_: {})
    with pytest.raises(ContextTooLong, match=f"differ from those of Transformers.*context of at most {limit}\\."):
        compile_decoder(model, context=limit + 1)
    assert next(guard.verdicts(model, limit)).convention == Convention(pads=True)


def test_a_model_that_looks_ahead_is_refused():
    class Centred(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **options):
            embedded = self.model.embed_tokens(input_ids)
            return super().forward(inputs_embeds=embedded - 0.1 * embedded.mean(1, keepdim=True), **options)

    with pytest.raises(VkcoreError, match="Centred is not supported at any context: its logits differ"):
        compile_decoder(Centred(make("llama").config).eval(), context=64)


def test_a_dropped_cache_write_is_noticed(monkeypatch):
    def store_in_a_copy(layer, cache, rows):
        return cache.index_copy(2, layer.positions, rows)

    monkeypatch.setattr(kv_cache.CacheLayer, "_store", store_in_a_copy)
    with pytest.raises(VkcoreError, match="its logits differ"):
        next(guard.verdicts(make("llama"), 64))


def test_the_config_and_the_random_state_are_left_alone():
    model = make("mistral", sliding_window=100, num_key_value_heads=2)
    config, state = model.config.to_dict(), torch.get_rng_state()
    next(guard.verdicts(model, 200))
    assert model.config.to_dict() == config and torch.equal(torch.get_rng_state(), state)


def test_a_model_without_a_twin_is_not_padded_and_says_so():
    class Wrapped(transformers.LlamaForCausalLM):
        def __init__(self):
            super().__init__(make("llama").config)

    with pytest.warns(UserWarning, match="decoding was not checked"):
        assert list(guard.verdicts(Wrapped(), 64, 2048)) == [guard.Verdict(Convention(), 64, 64)]
