"""The programs whose pipelines vendor_compilers.py builds: one layer or block of each kind, at a real model's width."""

from pathlib import Path
from typing import Any

import gguf_files
import numpy as np
import torch
from decoder_shapes import SHAPES

import vkcore

CONTEXT = 1024
_DECODERS = {
    "dense": SHAPES["llama-3.1-8b"]._replace(layers=1, vocab=4096),
    "experts": SHAPES["qwen3-30b-a3b"]._replace(layers=1, vocab=4096, experts=32),
}


def write_all(folder: Path) -> None:
    """Writes each NAME.vkp that the folder lacks. All but the language models get their inputs in NAME.npz."""
    from vk_gguf import load_model
    from vk_llm.export import compile_decoder

    for name, shape in _DECODERS.items():
        if not (path := folder / f"{name}.vkp").exists():
            gguf_files.write_model(shape, "Q4_K_M", source := path.with_suffix(".gguf"))
            compile_decoder(load_model(source), context=CONTEXT, precision="fp16", fallback=False).save(path)
    for name, make in (("convolutional", _convolutional), ("diffusion", _diffusion)):
        if not (path := folder / f"{name}.vkp").exists():
            module, inputs = make()
            np.savez(path.with_suffix(".npz"), *inputs)
            vkcore.compile(module.eval(), inputs, precision="fp16", fallback=False).save(path)


def _convolutional() -> tuple[Any, tuple[torch.Tensor, ...]]:
    from transformers import ResNetConfig, ResNetModel

    return ResNetModel(ResNetConfig(depths=[1, 1], hidden_sizes=[256, 512])), (torch.randn(4, 3, 224, 224),)


def _diffusion() -> tuple[Any, tuple[torch.Tensor, ...]]:
    from diffusers.models.unets.unet_2d_blocks import CrossAttnDownBlock2D

    block = CrossAttnDownBlock2D(320, 320, 1280, num_attention_heads=8, cross_attention_dim=768)
    return block, (torch.randn(2, 320, 64, 64), torch.randn(2, 1280), torch.randn(2, 77, 768))
