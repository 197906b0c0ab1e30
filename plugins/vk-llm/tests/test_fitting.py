"""A model that is too large is refused from its config, and a multimodal one runs as a text model."""

import pytest
import torch
import transformers
from vk_llm import fitting
from vk_llm.commands import Precision, Quantize, generate
from vk_llm.recipe import Recipe
from vk_llm.source import Source

from vkcore import VkcoreError, device_memory

TEXT = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96, "initializer_range": 0.2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 256, "eos_token_id": 257}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
MULTIMODAL = {
    "gemma3": {"text_config": TEXT | {"sliding_window": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION},
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": ROTARY},
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64},
    },
}


def config_of(folder, bits_that_fit):
    """Writes only the config of a model that fills the device at about this many bits a weight."""
    vocabulary = int(device_memory()[1] * 8 / bits_that_fit / 1024)
    sizes = TEXT | {"vocab_size": vocabulary, "hidden_size": 1024}
    transformers.LlamaConfig(**sizes, tie_word_embeddings=True).save_pretrained(folder)
    return str(folder)


def test_the_refusal_names_the_need_the_device_and_what_fits(tmp_path):
    name, memory = device_memory()
    with pytest.raises(VkcoreError, match=r"need at least [\d.,]+ GiB with --precision fp16") as caught:
        generate(config_of(tmp_path, 12), "Hi", precision=Precision.fp16)
    problem, _, cure = str(caught.value).partition("These would fit: ")
    assert f"{name} has {memory / 2**30:,.1f} GiB" in problem
    assert [option.split(" (")[0] for option in cure.split(", ")] == ["--quantize int8", "--quantize int4"]


def test_a_model_that_fits_gets_as_far_as_its_files(tmp_path):
    with pytest.raises(VkcoreError, match=r"tokenizer|Cannot load the weights"):
        generate(config_of(tmp_path, 5), "Hi", quantize=Quantize.int4)


def test_a_model_that_no_option_makes_fit(tmp_path):
    with pytest.raises(VkcoreError, match="No option makes it fit"):
        generate(config_of(tmp_path, 4), "Hi", quantize=Quantize.int4)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_runs_as_a_text_model(kind, tmp_path, tokenizer, capsys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MULTIMODAL[kind])
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.lm_head.weight.data[94:] *= 0.05  # so that it writes printable ASCII
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    matrices = {*model.model.language_model.parameters(), model.lm_head.weight}
    recipe = Recipe(Source.of(str(tmp_path)), "none", None, trust_remote_code=False)
    assert fitting.count_weights(config, recipe) == sum(weight.numel() for weight in matrices if weight.ndim > 1)

    prompt = "Longer than a window"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    generate(str(tmp_path), prompt, raw=True, max_tokens=8)
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(expected) and "on the CPU" not in printed.err
