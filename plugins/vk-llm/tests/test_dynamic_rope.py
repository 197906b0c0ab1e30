"""Rotary rates that depend on the text's length, beyond the length that the model was trained for."""

import copy

import pytest
import torch
import transformers
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore
from vkcore.testing import assert_same


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "calibration": [list(range(20))]}])
@torch.no_grad()
def test_every_prompt_gives_what_transformers_generates_from_the_whole_text(options):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, max_position_embeddings=16, rope_parameters=rope)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (1, 40))
    for weight in model.parameters():
        if weight.ndim > 1:  # Quantizing keeps these exactly.
            weight.copy_(torch.randint(-7, 8, weight.shape) / 16)[:, 0] = -8 / 16
    program = compile_decoder(model, context=64, chunk=4, fallback=False, **options)
    with vkcore.load(program) as loaded:
        decoder = Decoder(loaded, context=64, prepare=False)
        for position, end, start in [(0, 5, 0), (5, 14, 5), (14, 23, 0), (23, 40, 0), (6, 9, 0), (9, 11, 9)]:
            prompt = ids[0, position:end].tolist()
            assert decoder.resume_at(prompt, position) == start
            tokens = list(decoder.generate(prompt, 5, position=position))
            expected = copy.deepcopy(model).generate(
                ids[:, :end], max_new_tokens=5, eos_token_id=None, output_logits=True, return_dict_in_generate=True
            )
            assert tokens == expected.sequences[0, end:].tolist()
            assert_same(torch.tensor(decoder.logits()), expected.logits[-1][0], 1e-3)
