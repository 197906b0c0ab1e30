import numpy as np
import pytest
import torch
import transformers
from vk_llm.decoder import ContextFull, Decoder
from vk_llm.export import compile_decoder
from vk_llm.sampling import Sampling

import vkcore
from vkcore.testing import assert_same

CONTEXT, CHUNK = 24, 5
PROMPT = list(range(10, 21))


@pytest.fixture(scope="module")
def program(llama):
    return compile_decoder(llama, context=CONTEXT, chunk=CHUNK, fallback=False)


@pytest.fixture(scope="module")
def decoder(program):
    with vkcore.load(program, check=False) as model:  # the checking mode would wait for each step
        yield Decoder(model, context=CONTEXT, chunk=CHUNK)


@pytest.mark.parametrize("length", [1, 2, 5, 6, 10, 11])
def test_any_prompt_length_matches_transformers(decoder, eager_greedy, length):
    tokens, logits = eager_greedy(PROMPT[:length], 6)
    assert list(decoder.generate(PROMPT[:length], 6)) == tokens
    assert_same(torch.from_numpy(decoder.logits()), logits)


def test_the_checkpoint_is_neither_changed_nor_widened(program, llama):
    assert {parameter.dtype for parameter in llama.parameters()} == {torch.bfloat16}
    held = sum(value.data.nbytes for value in program.graph.values() if value.is_constant)
    assert held < 1.05 * sum(parameter.nbytes for parameter in llama.parameters())
    assert (program.report.partitions, len(program.graph.updates)) == (1, 4)  # keys, values, token and logits


def test_continues_from_a_position_after_an_early_stop(decoder, eager_greedy):
    tokens = decoder.generate(PROMPT, 10)
    first = [next(tokens), next(tokens)]
    tokens.close()
    expected = eager_greedy([*PROMPT, first[0], 40, 41], 4)[0]
    assert list(decoder.generate([40, 41], 4, position=len(PROMPT) + 1)) == expected


def test_sampling_follows_the_seed_and_records_nothing(decoder):
    def draw(seed):
        return list(decoder.generate(PROMPT, 12, Sampling(2.0, 40, 0.95, seed)))

    greedy = list(decoder.generate(PROMPT, 12))
    recordings = decoder.model.stats["recordings"]
    assert draw(1) == draw(1) and len({tuple(tokens) for tokens in (draw(1), draw(2), greedy)}) == 3
    assert decoder.model.stats["recordings"] == recordings


def test_every_token_that_fits_comes_before_the_context_is_full(decoder, eager_greedy):
    room, tokens = CONTEXT - len(PROMPT) + 1, []
    with pytest.raises(ContextFull, match="24 tokens is full"):
        tokens.extend(decoder.generate(PROMPT, room + 1))
    assert tokens == list(decoder.generate(PROMPT, room)) == eager_greedy(PROMPT, room)[0]
    with pytest.raises(ContextFull, match="takes 25 tokens"):
        decoder.generate(PROMPT, 1, position=14)


@pytest.mark.parametrize("prompt", [[], [[1, 2]], [1.5], [258], [-1], [999, *PROMPT], [*PROMPT, 999]])
def test_a_bad_prompt_is_refused_and_the_next_works(decoder, eager_greedy, prompt):
    with pytest.raises(vkcore.VkcoreError, match=r"token ids|range"):
        list(decoder.generate(prompt, 3))
    assert list(decoder.generate(np.array(PROMPT, np.int32), 3)) == eager_greedy(PROMPT, 3)[0]


def test_a_context_larger_than_the_programs_is_an_error(decoder):
    with pytest.raises(vkcore.VkcoreError, match="24"):
        list(Decoder(decoder.model, context=99, chunk=CHUNK).generate(PROMPT, 20))
    decoder.model.reset()


def test_no_tokens(decoder):
    assert list(decoder.generate(PROMPT, 0)) == []


@pytest.mark.parametrize("context, chunk", [(2, 1), (4, 512)])
def test_the_smallest_sizes(llama, eager_greedy, context, chunk):
    with vkcore.load(compile_decoder(llama, context=context, chunk=chunk)) as model:
        tokens = list(Decoder(model, context=context, chunk=chunk).generate(PROMPT[:context], 1))
    assert tokens == eager_greedy(PROMPT[:context], 1)[0]


def test_recurrent_state_is_refused():
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1))
    with pytest.raises(vkcore.VkcoreError, match="training mode"):
        compile_decoder(model, context=8)
    with pytest.raises(vkcore.VkcoreError, match="not a plain KV cache"):
        compile_decoder(model.eval(), context=8)
