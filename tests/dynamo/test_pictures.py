"""Shrunken diffusers pipelines make eager's pictures, with each compiled part as one GPU partition."""

import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers

RECIPE = Path(__file__).parents[2] / "docs/recipes/pictures.md"


def vae(**config):
    return diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4, **config).eval()


def stable_diffusion():
    tokens = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: number for number, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    text = transformers.CLIPTextConfig(vocab_size=54, bos_token_id=52, eos_token_id=53, **sizes)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),  # The block between them has the attention.
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=1,
    )
    return diffusers.StableDiffusionPipeline(
        vae=vae(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8),
        unet=unet.eval(),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def assert_on_the_gpu(programs, count):
    assert [(program.report.partitions, len(program.report.cpu_ops)) for program in programs] == [(1, 0)] * count


def assert_alike(actual, expected, levels):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert np.abs(actual - expected).max() <= levels < expected.std() / 4


def test_the_recipe_with_stable_diffusion(programs, monkeypatch, tmp_path):
    pipe, names = stable_diffusion().to(torch.float16), {}
    jobs = [("a lighthouse at dusk", 20), ("two boats", 3)]

    def picture(prompt, steps):
        return pipe(prompt, num_inference_steps=steps, generator=torch.manual_seed(0)).images[0]

    expected = [picture(*job) for job in jobs]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda name, torch_dtype: pipe)
    exec(re.findall(r"```py\n(.*?)```", RECIPE.read_text("utf-8"), re.DOTALL)[0], names)
    assert_alike(names["image"], expected[0], levels=4)
    assert_alike(picture(*jobs[1]), expected[1], levels=4)
    assert_on_the_gpu(programs, 3)


@pytest.mark.parametrize("sides", [[8], pytest.param([8, 12, 16], marks=pytest.mark.slow)], ids=str)
def test_flux(sides, programs):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler, absent = diffusers.FlowMatchEulerDiscreteScheduler(), [None] * 4  # The text comes encoded.
    pipe = diffusers.FluxPipeline(scheduler, vae(shift_factor=0.1), *absent, transformer.eval())
    text = {"prompt_embeds": torch.randn(1, 5, 16), "pooled_prompt_embeds": torch.randn(1, 16)}

    def picture(side):
        return pipe(**text, height=side, width=side, num_inference_steps=3, generator=torch.manual_seed(0)).images[0]

    expected = list(map(picture, sides))
    pipe.transformer = torch.compile(pipe.transformer, backend="vkcore", fullgraph=True)
    pipe.vae.decode = torch.compile(pipe.vae.decode, backend="vkcore", fullgraph=True)
    for side, wanted in zip(sides, expected, strict=True):
        assert_alike(picture(side), wanted, levels=1)
    assert_on_the_gpu(programs, 2 if len(sides) == 1 else 4)
