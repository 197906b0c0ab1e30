import gguf
import numpy as np
import pytest
import torch
from vk_gguf import load_model
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore

pytestmark = pytest.mark.filterwarnings("ignore:Weights in .* are widened")


def assert_near(ours, theirs, name):
    # llama.cpp reads Gemma's GELU from a table of halves.
    tolerance = 3e-3 if "gemma" in name else 5e-5
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


def eager_logits(path, ids):
    with torch.no_grad():
        return load_model(path).float()(torch.tensor([ids])).logits[0, -1].numpy()


def test_logits_match_llama_cpp(model_case, variant, logits):
    name = model_case["name"]
    assert_near(eager_logits(variant(**model_case["variant"]), model_case["ids"]), logits[name], name)


@pytest.mark.parametrize(
    "name", ["types", "llama-3", "qwen2-yarn", "gemma2", "gemma3-period", "phi3-longrope", "qwen2moe", "qwen35"]
)
def test_logits_on_the_gpu_match_llama_cpp(name, variant, expected, logits):
    case = expected["model_case"][name]
    program = compile_decoder(load_model(variant(**case["variant"])), context=64, chunk=16, fallback=False)
    assert "widened" not in str(program.report)
    with vkcore.load(program, check=False) as model:
        decoder = Decoder(model, context=64, chunk=16, prepare=False)
        list(decoder.generate(case["ids"][:32], 1))
        for position in range(32, len(case["ids"])):
            list(decoder.generate(case["ids"][position : position + 1], 1, position=position))
        assert_near(decoder.logits(), logits[name], name)


@pytest.mark.parametrize("part", [1, 3])
def test_any_part_of_a_split_model_opens_it(files, expected, logits, part):
    ours = eager_logits(files / f"split-0000{part}-of-00003.gguf", expected["model_case"]["llama"]["ids"])
    assert_near(ours, logits["llama"], "llama")


def test_a_file_with_no_tokenizer_loads(variant, contents, expected, logits):
    keys = {key: None for key in contents("llama")[0] if key.startswith("tokenizer.")}
    path = variant("llama", keys | {"tokenizer.ggml.model": "none"})
    assert_near(eager_logits(path, expected["model_case"]["llama"]["ids"]), logits["llama"], "llama")


@pytest.mark.parametrize("file", ["llama", "phi3"])
def test_a_stated_window_is_kept(variant, file):
    """llama.cpp ignores these windows. Two layers with a window of 4 see the last 7 tokens."""
    path = variant(file, {"*.attention.sliding_window": 4})
    first, unseen, seen = (eager_logits(path, [*start, *range(20, 26)]) for start in ([5, 6], [7, 6], [5, 7]))
    assert np.array_equal(first, unseen) and not np.allclose(first, seen)


def test_keys_that_change_nothing_are_accepted(variant, expected, logits):
    keys = {"*.use_parallel_residual": True, "*.expert_count": 0, "*.attention.causal": True, "*.vocab_size": 309}
    path = variant("qwen2", keys | {"*.rope.scaling.finetuned": False, "general.license": "mit"})
    assert_near(eager_logits(path, expected["model_case"]["qwen2"]["ids"]), logits["qwen2"], "qwen2")


def test_gemma_3_takes_a_flag_for_each_layer(variant, expected, logits):
    keys = {"*.attention.sliding_window_pattern": [True, False], "*.rope.freq_base_swa": 50.0}
    ours = eager_logits(variant("gemma3", keys), expected["model_case"]["gemma3"]["ids"])
    assert_near(ours, logits["gemma3-period"], "gemma3")


def test_layers_that_draft_tokens_are_left_out(variant, expected, logits):
    keys = {"*.nextn_predict_layers": 1, "*.attention.recurrent_layers": [True, False, False]}
    keys["*.full_attention_interval"] = 4  # The flags count, and not this.
    path = variant("qwen35", keys, {"blk.2.nextn.enorm.weight": [1] * 64}, layers=3)
    assert_near(eager_logits(path, expected["model_case"]["qwen35"]["ids"]), logits["qwen35"], "qwen35")


def test_tied_weights_are_held_once(files):
    model = load_model(files / "qwen3.gguf")
    assert model.lm_head.weight_codes.data_ptr() == model.model.embed_tokens.weight_codes.data_ptr()


@pytest.mark.parametrize("kind, dtype", [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_halves_are_not_widened(variant, contents, kind, dtype):
    kind, floats = gguf.GGMLQuantizationType[kind], gguf.dequantize(*contents("llama")[1]["output.weight"])
    weight = load_model(variant("llama", tensors={"output.weight": (gguf.quantize(floats, kind), kind)})).lm_head.weight
    assert weight.dtype == dtype and torch.equal(weight, torch.from_numpy(floats).to(dtype))


def test_types_that_grow_are_named(files):
    with pytest.warns(UserWarning, match="IQ3_S, Q2_K, Q3_K, TQ1_0, TQ2_0 are widened"):
        load_model(files / "types.gguf")
