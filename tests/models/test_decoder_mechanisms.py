"""One shrunken model for each way in which language models attend, or keep what they have read."""

import runpy
import warnings
from pathlib import Path

import pytest
import torch
from vk_llm.abilities import Abilities
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder
from vk_llm.states import READS_STATE

import vkcore
from vkcore.testing import assert_same

shrunken = runpy.run_path(str(Path(__file__).parents[2] / "scripts/shrunken_models.py"))["shrunken"]
CONTEXT, CHUNK = 46, 6
# Chunks of every length from several offsets, the end of the context, a step back, and then a new text.
PROMPTS = [(0, 5), (5, 6), (6, 19), (19, 21), (21, 22), (22, 33), (33, CONTEXT), (27, 30), (0, 1), (1, 8)]
recent = pytest.mark.skipif(not READS_STATE, reason="this Transformers is too old for models with state")


@pytest.mark.parametrize(
    "kind, chunk",
    [
        pytest.param("deepseek_v3", CHUNK, id="latent attention"),
        pytest.param("llama4_text", CHUNK, id="chunked attention"),
        pytest.param("gemma3n_text", CHUNK, id="layers that share a cache"),
        pytest.param("bloom", CHUNK, id="ALiBi"),
        pytest.param("megatron-bert", CHUNK, id="a cache with room for an encoder", marks=pytest.mark.slow),
        pytest.param("roformer", CHUNK, id="a range made from the cache's length", marks=pytest.mark.slow),
        pytest.param("deepseek_v32", CHUNK, id="an indexer of tokens", marks=recent),
        pytest.param("qwen4_text", CHUNK, id="an indexer of groups", marks=recent),
        pytest.param("zaya", CHUNK, id="a size of one less than the chunk", marks=recent),
        pytest.param("zamba", 1, id="state that only a single token continues", marks=recent),
    ],
)
@torch.no_grad()
def test_a_mechanism_matches_transformers(kind, chunk):
    model = shrunken(kind)
    with warnings.catch_warnings(record=True, action="always") as said:
        program = compile_decoder(model, context=CONTEXT, chunk=CHUNK, fallback=False)
    assert Abilities.read(program.metadata).chunk == chunk
    assert any("token by token" in str(warning.message) for warning in said) == (chunk == 1)
    ids = torch.randint(3, 160, (1, CONTEXT))
    with vkcore.load(program, check=False) as loaded:
        decoder = Decoder(loaded, context=CONTEXT, prepare=False)
        for start, end in PROMPTS:
            ids[0, start:end] = torch.randint(3, 160, (end - start,))
            list(decoder.generate(ids[0, start:end].tolist(), 1, position=start))
            expected = model(input_ids=ids[:, :end], use_cache=False).logits[0, -1]
            assert_same(torch.tensor(decoder.logits()), expected, 1e-3)
        recordings = loaded.stats["recordings"]
        list(decoder.generate([3], 4, position=8))
        assert loaded.stats["recordings"] == recordings


@torch.no_grad()
def test_a_slice_that_counts_back_from_a_context_of_any_length_takes_a_single_token():
    model, ids = shrunken("gpt_neo"), torch.randint(3, 160, (1, 1))
    with vkcore.load(compile_decoder(model, context=CONTEXT, max_context=64, chunk=CHUNK), check=False) as loaded:
        decoder = Decoder(loaded, context=CONTEXT, prepare=False)
        list(decoder.generate(ids[0].tolist(), 1))
        assert_same(torch.tensor(decoder.logits()), model(input_ids=ids).logits[0, -1], 1e-3)


@pytest.mark.parametrize(
    "kind, cause",
    [
        ("git", r"it needs a tensor's value.* in Python \(line \d+ of modeling_git.py\)"),
        ("openai-gpt", "does not keep what it has read in a cache of Transformers"),
    ],
)
def test_a_refusal_names_its_cause(kind, cause):
    with pytest.raises(vkcore.VkcoreError, match=f"is not supported: .*{cause}"):
        compile_decoder(shrunken(kind), context=CONTEXT)
