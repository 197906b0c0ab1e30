import numpy as np
import pytest
import torch
import transformers
from vk_llm import stand_ins, step
from vk_llm.abilities import Abilities
from vk_llm.chunks import cut, usual_lengths
from vk_llm.decoder import ContextFull, Decoder
from vk_llm.export import compile_decoder
from vk_llm.sampling import Sampling
from vk_llm.states import READS_STATE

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


def test_no_length_records_anything_once_the_decoder_is_made(program, eager_greedy):
    with vkcore.load(program, check=False) as model:
        decoder = Decoder(model, context=CONTEXT, chunk=CHUNK)
        recordings = model.stats["recordings"]
        for length in range(1, len(PROMPT) + 1):
            assert list(decoder.generate(PROMPT[-length:], 2)) == eager_greedy(PROMPT[-length:], 2)[0]
        assert model.stats["recordings"] == recordings > 0


def test_preparing_for_one_prompt(program):
    with vkcore.load(program, check=False) as model:
        decoder = Decoder(model, context=CONTEXT, chunk=CHUNK, prepare=False)
        assert model.stats["recordings"] == 0
        decoder.prepare(8)
        recordings = model.stats["recordings"]
        list(decoder.generate(PROMPT[:8], 3))
        assert model.stats["recordings"] == recordings
        decoder.prepare()
        assert model.stats["recordings"] > recordings


@pytest.mark.parametrize("context, chunk", [(CONTEXT, 512), (CONTEXT, 3), (14, CHUNK)])
def test_a_padded_chunk_at_the_end_of_the_context(decoder, eager_greedy, context, chunk):
    other, ids = Decoder(decoder.model, context=context, chunk=chunk), list(range(30, 30 + context))
    list(other.generate(ids[:-3], 1))
    list(other.generate(ids[-3:], 1, position=context - 3))
    assert_same(torch.from_numpy(other.logits()), eager_greedy(ids, 1)[1])


def test_padding_does_not_need_the_fused_cache_write(llama, eager_greedy):
    program = compile_decoder(llama, context=CONTEXT, chunk=16, plugins=["vk-aten", "vk-asserts"])
    assert Abilities.read(program.metadata).pads
    with vkcore.load(program) as model:
        decoder = Decoder(model, context=CONTEXT, prepare=False)
        assert list(decoder.generate(PROMPT, 3)) == eager_greedy(PROMPT, 3)[0]
        assert_same(torch.from_numpy(decoder.logits()), eager_greedy(PROMPT, 3)[1])


@pytest.mark.parametrize("longest", [1, 5, 64, 100, 512])
@pytest.mark.parametrize("pads", [False, True])
def test_chunks_cover_the_prompt_with_few_lengths(longest, pads):
    lengths = usual_lengths(longest)
    assert lengths == sorted(set(lengths)) and lengths[-1] == longest and len(lengths) <= 14
    for count in range(1, 2 * longest + 2):
        chunks = cut(count, lengths, pads)
        assert [start + row for start, held, _ in chunks for row in range(held)] == list(range(count))
        assert all(rows in lengths and held <= rows < min(2 * held, held + 64) for _, held, rows in chunks)
        assert len(chunks) == -(-count // longest) if pads else all(held == rows for _, held, rows in chunks)


def test_one_program_serves_many_contexts(llama, eager_greedy):
    program = compile_decoder(llama, context=CONTEXT, max_context=96, fallback=False, metadata={"own": "kept"})
    assert Abilities.read(program.metadata).max_context == 96 and program.metadata["own"] == "kept"
    for context, sizes in ((CONTEXT, None), (5, {"context": 5}), (70, {"context": 70})):
        with vkcore.load(program, sizes=sizes) as model:
            decoder, ids = Decoder(model, context=context, prepare=False), list(range(10, 9 + context))
            assert list(decoder.generate(ids, 2)) == eager_greedy(ids, 2)[0]
            assert_same(torch.from_numpy(decoder.logits()), eager_greedy(ids, 2)[1])
            assert model.read_buffer("layers.0.key_cache").shape[2] == context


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


@pytest.mark.parametrize("name", ["min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"])
def test_settings_that_it_cannot_apply_are_refused(decoder, name):
    with pytest.raises(vkcore.VkcoreError, match=r"Use vk_llm\.LLM"):
        decoder.generate(PROMPT, 1, Sampling(**{name: {1: 2.0} if name == "logit_bias" else 0.5}))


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


def test_recurrent_state_is_refused_without_a_plugin_for_it(monkeypatch):
    monkeypatch.setattr(step, "installed", list)
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1))
    with pytest.raises(vkcore.VkcoreError, match="training mode"):
        compile_decoder(model, context=8)
    with pytest.raises(vkcore.VkcoreError, match="Install vk-recurrent" if READS_STATE else "Upgrade Transformers"):
        compile_decoder(model.eval(), context=8)


def test_a_state_of_another_kind_is_refused():
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(vocab_size=16, hidden_size=8, num_hidden_layers=2))
    with pytest.raises(vkcore.VkcoreError, match="in a form of its own"):
        compile_decoder(model.eval(), context=8)


@pytest.mark.skipif(not READS_STATE, reason="this Transformers is too old for models with state")
def test_convolution_state_needs_no_plugin(monkeypatch):
    monkeypatch.setattr(stand_ins, "installed", list)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]}
    model = transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**sizes, **heads, initializer_range=0.3)).eval()
    with vkcore.load(compile_decoder(model, context=CONTEXT)) as loaded, torch.no_grad():
        decoder = Decoder(loaded, context=CONTEXT, prepare=False)
        for start, end in [(0, 5), (5, 6), (6, 11), (0, 1), (1, 3), (2, 4)]:
            list(decoder.generate(PROMPT[start:end], 1, position=start))
            assert_same(torch.tensor(decoder.logits()), model(torch.tensor([PROMPT[:end]])).logits[0, -1])
