import copy

import pytest
import torch
from vk_llm.building import codec_of
from vk_llm.calibration import sample_text
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore


@pytest.fixture(scope="module")
def codec(tokenizer):
    return codec_of(tokenizer, None)


def test_sampled_text_is_seeded_varied_and_likely(llama, codec):
    stages, state = [], torch.get_rng_state()
    texts = sample_text(llama, codec, stages.append)
    assert torch.equal(torch.get_rng_state(), state)
    assert texts == sample_text(llama, codec) and len(stages) > 1
    assert len(set(map(tuple, texts))) == len(texts)
    assert {len(text) for text in texts} == {llama.config.max_position_embeddings}
    opening = codec.encode('"u"')
    assert texts[0][: len(opening)] == opening != texts[1][: len(opening)] and texts[1][0] == opening[0]
    # On average, a model is as surprised by its own samples as it expects to be.
    ids = torch.tensor(texts)
    with torch.no_grad():
        chances = torch.distributions.Categorical(logits=llama(ids).logits[:, 8:-1].float())
    assert 0.95 < -chances.log_prob(ids[:, 9:]).mean() / chances.entropy().mean() < 1.05


@pytest.mark.parametrize("max_context", [None, 96])
def test_calibration_brings_a_decoder_nearer_to_float(llama, max_context):
    model = copy.deepcopy(llama).float()
    for weight in model.parameters():
        weight.data *= 0.2 if weight.ndim == 2 else 1  # With larger ones, attention magnifies errors at random.
    model.model.norm.weight.data[::16] *= 30  # loud columns, which only calibration can know of
    texts = sample_text(model, None)
    prompts = [text[:20] for text in texts[:24]]
    with torch.no_grad():
        expected = model(torch.tensor(prompts)).logits[:, -1]

    def error(calibration):
        sizes = {"context": 40, "chunk": 40}
        program = compile_decoder(
            model, **sizes, max_context=max_context, quantize="int4", calibration=calibration, fallback=False
        )
        logits = []
        with vkcore.load(program, check=False) as loaded:
            decoder = Decoder(loaded, **sizes)
            for prompt in prompts:
                list(decoder.generate(prompt, 1))
                logits.append(torch.tensor(decoder.logits()))
        return (torch.stack(logits) - expected).square().mean()

    assert error(texts[24:]) < 0.7 * error(None)


@pytest.mark.parametrize("texts", ["text", True, [], ["text"], [[]], [1, 2], [[1.5]], [[258]], [[-1]], [[[1], 2]]])
def test_bad_texts_are_refused(llama, texts):
    with pytest.raises(vkcore.VkcoreError, match="token ids"):
        compile_decoder(llama, context=8, quantize="int4", calibration=texts)
