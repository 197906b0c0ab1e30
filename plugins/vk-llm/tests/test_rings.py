"""Sliding-window layers that hold only their window."""

import random

import pytest
import torch
import transformers
from vk_llm import export, guard, kv_cache
from vk_llm.abilities import ANY_DISTANCE, Abilities
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder
from vk_llm.step import RING_CONVENTIONS, Convention, Probe, Step

import vkcore
from vkcore.testing import assert_same

WINDOW, CHUNK, CONTEXT = 6, 4, 64
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
SIZES |= {"num_key_value_heads": 1, "vocab_size": 96, "sliding_window": WINDOW, "initializer_range": 0.2}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}


def make(kind, **fields):
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | fields)
    ).eval()


@pytest.fixture
def short_contexts_have_rings(monkeypatch):
    monkeypatch.setattr(export, "_LONGEST_WITHOUT_RINGS", 0)


@pytest.mark.usefixtures("short_contexts_have_rings")
@pytest.mark.parametrize("kind, fields", [("gemma3_text", BOTH_KINDS), ("mistral", {})])
@torch.no_grad()
def test_a_ring_is_right_however_far_a_prompt_goes_back(kind, fields):
    model, chance = make(kind, **fields), random.Random(0)
    program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, max_context=128, fallback=False)
    with vkcore.load(program, check=False) as loaded:
        assert loaded.read_buffer("layers.0.key_cache").shape[2] == WINDOW + CHUNK - 1
        decoder, text, starts = Decoder(loaded, context=CONTEXT, prepare=False), [], []
        # Several short steps back add up, since what was overwritten stays lost.
        for back, count in [(0, 30), (0, 1), (CHUNK, 1), (1, 9), (CHUNK + 1, 7), (3, 1), (3, 1), (99, 2), (0, 20)]:
            position, prompt = max(len(text) - back, 0), chance.sample(range(3, 96), count)
            starts.append(decoder.resume_at(prompt, position))
            list(decoder.generate(prompt, 1, position=position))
            text = text[:position] + prompt
            assert_same(torch.tensor(decoder.logits()), model(torch.tensor([text]), use_cache=False).logits[0, -1])
    assert starts == [0, 30, 27, 27, 0, 35, 22, 0, 2]  # 22 is a snapshot


@pytest.mark.usefixtures("short_contexts_have_rings")
def test_a_short_context_keeps_every_token():
    program = compile_decoder(make("mistral"), context=16, chunk=CHUNK, max_context=128)
    abilities = Abilities.read(program.metadata)
    assert (abilities.max_context, abilities.rewind) == (2 * (WINDOW + CHUNK), ANY_DISTANCE)


def test_a_ring_whose_mask_is_wrong_is_not_used(monkeypatch):
    model = make("gemma3_text", **BOTH_KINDS)
    assert next(guard.verdicts(model, 9000, first=RING_CONVENTIONS)).convention == Convention(pads=True, rings=True)
    monkeypatch.setattr(kv_cache.RingLayer, "get_mask_sizes", kv_cache.CacheLayer.get_mask_sizes)
    assert next(guard.verdicts(model, 9000, first=RING_CONVENTIONS)).convention == Convention(pads=True)


@pytest.mark.parametrize("rings, mebibytes", [(False, 832), (True, 150)])
def test_the_cache_of_gemma_3_1b_in_halves(rings, mebibytes):
    model = make("gemma3_text", num_hidden_layers=26, head_dim=256, sliding_window=512)
    step = Step(model, Probe.of(model), 32768, Convention(rings=rings), 512)
    assert round(sum(2 * cache.numel() for cache in step.layers.buffers()) / 2**20) == mebibytes
