"""Rotary rates that depend on the text's length, beyond the length that the model was trained for."""

import copy

import pytest
import torch
import transformers
from vk_llm.decoder import ContextFull, Decoder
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


@pytest.mark.parametrize("context", [40, 16])
@torch.no_grad()
def test_longrope_reads_the_text_again_only_when_it_crosses_the_switch(context):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": None}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    config = transformers.Phi3Config(**sizes, **lengths, num_attention_heads=2, rope_parameters=rope, eos_token_id=2)
    config.initializer_range = 0.3
    model, text = transformers.Phi3ForCausalLM(config).eval(), []
    program = compile_decoder(model, context=40, chunk=4, max_context=64, fallback=False)
    with vkcore.load(program, sizes={"context": context}) as loaded:
        decoder = Decoder(loaded, context=context, prepare=False)
        if context == 16:
            tokens = decoder.generate(list(range(14)), 5)
            assert len([next(tokens) for _ in range(3)]) == 3
            with pytest.raises(ContextFull):
                next(tokens)
            return
        # The reply crosses the switch; ends at it; starts at it; and a prompt crosses it in each direction.
        cases = [(0, 5, 0), (5, 14, 5), (18, 25, 18), (20, 21, 20), (9, 12, 0), (15, 16, 15), (2, 4, 0), (6, 30, 0)]
        for position, end, start in cases:
            text[position:] = prompt = [(token + 1) % 64 for token in [*text, *range(end)][position:end]]
            assert decoder.resume_at(prompt, position) == start
            tokens = list(decoder.generate(prompt, 5, position=position))
            expected = model.generate(
                torch.tensor([text]),
                max_new_tokens=5,
                eos_token_id=None,
                output_logits=True,
                return_dict_in_generate=True,
            )
            text += tokens
            assert text == expected.sequences[0].tolist()
            assert_same(torch.tensor(decoder.logits()), expected.logits[-1][0], 1e-3)
