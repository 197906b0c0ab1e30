"""Well-known networks other than language models, with random weights, and inputs for them."""

from typing import Any


def build(name: str, batch: int = 1) -> tuple[Any, dict[str, Any]]:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(min(4, torch.get_num_threads()))
    torch.set_grad_enabled(False)
    module, inputs = (_from_diffusers if name.startswith("sd-") else _from_transformers)(name, batch)
    return module.eval(), inputs


def _from_transformers(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers as hf

    if name == "bert-base":
        ids = torch.randint(30_000, (batch, 128))
        return hf.BertModel(hf.BertConfig()), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "whisper-small":
        config = hf.WhisperConfig(
            d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072, decoder_layers=0
        )
        return hf.WhisperModel(config).encoder, {"input_features": torch.randn(batch, 80, 3000)}
    if name == "vit-base":
        model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))
    else:
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):  # or activations grow past the range of halves
                layer.weight.uniform_(0.5, 1.0), layer.bias.normal_(std=0.1)
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _from_diffusers(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    """The parts of Stable Diffusion 1.5, for pictures of 512 x 512 pixels."""
    import diffusers
    import torch

    latents = torch.randn(batch, 4, 64, 64)
    if name == "sd-unet":
        inputs = {"timestep": torch.full((batch,), 500.0), "encoder_hidden_states": torch.randn(batch, 77, 768)}
        return diffusers.UNet2DConditionModel(cross_attention_dim=768), {"sample": latents, **inputs}
    autoencoder = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return torch.nn.Sequential(autoencoder.post_quant_conv, autoencoder.decoder), {"input": latents}


def results_of(output: Any) -> list[Any]:
    """The tensors or arrays that a network returned."""
    return list(output.values()) if isinstance(output, dict) else [output]
