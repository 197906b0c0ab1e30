"""Transformers' own `generate` on a compiled forward. docs/recipes/transformers.md runs `pipeline`."""

import functools
import gc

import pytest
import torch
import transformers

from vkcore.runtime.vulkan.device import open_device

SIZES = {"vocab_size": 192, "hidden_size": 128, "intermediate_size": 8192, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def sliding_window():
    return transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, sliding_window=16))


def encoder_decoder():
    sizes = {"d_model": 128, "d_ff": 16384, "num_layers": 1, "num_heads": 2, "initializer_factor": 4.0}
    config = transformers.T5Config(vocab_size=192, eos_token_id=None, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "cache", "most_graphs"),
    [
        (llama, "static", 3),
        pytest.param(llama, None, 4, marks=pytest.mark.slow),
        pytest.param(sliding_window, "static", 7, marks=pytest.mark.slow),
        pytest.param(encoder_decoder, None, 6, marks=pytest.mark.slow),
    ],
)
def test_replies_of_any_length_take_a_few_graphs_and_one_copy_of_the_weights(make, cache, most_graphs, programs):
    model = make().eval()
    model.generation_config.cache_implementation = cache
    jobs = [(torch.randint(1, 192, (1, prompt)), reply) for prompt, reply in [(7, 4), (9, 20), (12, 45), (5, 3)]]
    expected = [model.generate(ids, max_new_tokens=count) for ids, count in jobs]
    assert len(expected[2].unique()) > 3
    gc.collect()
    options, graphs, memory = {"fallback": False, "check": False}, [], []
    model.forward = torch.compile(model.forward, backend="vkcore", fullgraph=True, options=options)
    model.forward = noting_memory(model.forward, memory)
    for (ids, count), wanted in zip(jobs, expected, strict=True):
        assert torch.equal(model.generate(ids, max_new_tokens=count), wanted)
        graphs.append(len(programs))
    assert 1 < graphs[1] == graphs[-1] <= most_graphs
    assert max(memory) - memory[0] < sum(weight.nbytes for weight in model.parameters()) / 2


def noting_memory(forward, memory):
    @functools.wraps(forward)
    def noted(*args, **kwargs):
        result = forward(*args, **kwargs)
        memory.append(sum(open_device(None).heap_use))
        return result

    return noted


def test_a_static_cache_is_sent_once_in_a_reply(uploads):
    model, ids = llama().eval(), torch.randint(1, 192, (1, 7))
    how = {"max_new_tokens": 8, "cache_implementation": "static", "max_cache_len": 256}
    expected = model.generate(ids, **how)
    model.forward = torch.compile(model.forward, backend="vkcore", mode="reduce-overhead", fullgraph=True)
    assert torch.equal(model.generate(ids, **how), expected)
    assert uploads == [(1, 2, 256, 64)] * 2
