"""The Llama shapes that are timed, as stock Transformers models with random weights."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    dim: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool


SHAPES = {
    "tiny": Shape(256, 512, 2, 4, 2, 1024, tied=True),  # for trying the scripts on a software driver
    "smollm2-135m": Shape(576, 1536, 30, 9, 3, 49152, tied=True),
    "llama-3.2-1b": Shape(2048, 8192, 16, 32, 8, 128256, tied=True),
    "llama-3.1-8b": Shape(4096, 14336, 32, 32, 8, 128256, tied=False),
}


def random_llama(shape: Shape) -> Any:
    """The same bfloat16 model in every process. Its matrices are overlapping windows on one pool of random numbers."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=shape.dim,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocab,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(4_194_301, generator=generator) * shape.dim**-0.5).bfloat16()
    pool = noise.repeat(max(shape.vocab, shape.hidden) * shape.dim // len(noise) + 2)
    for name, weight in list(model.named_parameters()):
        start = int(torch.randint(len(noise), (), generator=generator))
        data = pool[start : start + weight.numel()].view(weight.shape)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(data if data.ndim == 2 else data + 1, False))
    if shape.tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()
