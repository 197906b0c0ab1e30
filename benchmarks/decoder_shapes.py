"""The shapes of the language models that are timed, as stock Transformers models with random weights."""

import inspect
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Shape(NamedTuple):
    model_type: str
    dim: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    tied: bool = True
    window: int | None = None  # of the layers that see only recent tokens
    experts: int = 0  # If there are any, `hidden` is the width of each.
    used_experts: int = 0
    # If there are any, three layers in four use the gated delta rule, with this many heads of keys and of values alike.
    delta_heads: int = 0

    def is_head(self, parameter: str) -> bool:
        return ("embed_tokens" if self.tied else "lm_head") in parameter


SHAPES = {
    "smollm2-135m": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "llama-3.2-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "llama-3.1-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, tied=False),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "qwen3-4b": Shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936),
    "gemma-3-1b": Shape("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, window=512),
    "qwen3-30b-a3b": Shape("qwen3_moe", 2048, 768, 48, 32, 4, 128, 151936, tied=False, experts=128, used_experts=8),
    "qwen3.5-0.8b": Shape("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320, delta_heads=16),
    # These are for trying the scripts on a software driver.
    "tiny": Shape("llama", 256, 512, 2, 4, 2, 64, 1024),
    "tiny-qwen": Shape("qwen3", 128, 256, 2, 4, 2, 64, 1024, tied=False),
    "tiny-gemma": Shape("gemma3_text", 128, 256, 6, 2, 1, 32, 1024, window=32),
    "tiny-moe": Shape("qwen3_moe", 128, 64, 2, 4, 2, 32, 1024, tied=False, experts=8, used_experts=2),
    "tiny-hybrid": Shape("qwen3_5_text", 256, 256, 4, 2, 1, 256, 1024, delta_heads=2),
}
# The large mixture with fewer layers, which takes less time and memory to prepare.
SHAPES |= {f"qwen3-30b-a3b-{count}layers": SHAPES["qwen3-30b-a3b"]._replace(layers=count) for count in (4, 12, 24)}
POSITIONS, EPS = 65536, 1e-5
# Every matrix is made of rows picked from a pool of this many, so that even the largest shape is quick to make.
POOL_ROWS = 1021
SPREAD = 0.5  # of a projection's results, for inputs with a spread of 1
# Factors for some parameters of a mixture. Random attention makes all tokens alike, and deep layers would then use only
# a quarter of their experts, so the layers are made quiet beside the embedding. Rounding swaps a token's last expert
# for the next best in about one layer of a hundred, so the routers are made sharp, which gives that one little weight.
_MIXTURE_FACTORS = {"input_layernorm.weight": 0.007, "post_attention_layernorm.weight": 0.15, "mlp.gate.weight": 40}


def generator(name: str) -> np.random.Generator:
    """The same numbers for the same name, in every process."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def picked_rows(name: str, count: int) -> np.ndarray:
    return generator(name).integers(POOL_ROWS, size=count)


def stack_rows(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The rows of the pool for each expert of a stack."""
    return picked_rows(name, shape[0] * shape[1]).reshape(shape[:2])


def is_float(name: str, weight: Any) -> bool:
    """Files keep these as floats. Each row of a router then differs, so that no two experts have the same score."""
    return weight.ndim == 1 or name.endswith((".mlp.gate.weight", ".conv1d.weight"))


def stored_floats(shape: Shape, name: str, size: tuple[int, ...]) -> np.ndarray:
    """Such a parameter, as a GGUF file holds it."""
    if len(size) > 1:
        values = generator(name).standard_normal((size[0], size[-1])) * size[-1] ** -0.5
    elif name.endswith(".A_log"):  # Some heads remember hundreds of tokens.
        values = -np.exp(generator(name).uniform(-6, 0, size[0]))
    else:
        values = generator(name).uniform(0.75, 1.25, size[0])
    factor = _MIXTURE_FACTORS.get(name.split(".", 3)[-1], 1) if shape.experts else 1
    return (values * factor).astype(np.float32)


def float_parameter(shape: Shape, name: str, size: tuple[int, ...]) -> Any:
    """The same as the model holds it. The norms of Gemma and Qwen 3.5 add 1 to theirs."""
    import torch

    values = stored_floats(shape, name, size).reshape(tuple(size))
    is_shifted = shape.model_type.startswith(("gemma", "qwen3_5")) and "norm" in name and "linear_attn" not in name
    return torch.from_numpy(np.log(-values) if name.endswith(".A_log") else values - is_shifted)


def float_pool(cols: int) -> np.ndarray:
    return generator(str(cols)).standard_normal((POOL_ROWS, cols), np.float32) * np.float32(SPREAD / cols**0.5)


def empty_model(shape: Shape) -> Any:
    """A model whose parameters are not filled in, and so take no memory yet."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    extras = {"sliding_window": shape.window, "query_pre_attn_scalar": shape.head_size} if shape.window else {}
    if shape.experts:
        extras |= {"num_experts": shape.experts, "num_experts_per_tok": shape.used_experts, "norm_topk_prob": True}
        extras |= {"moe_intermediate_size": shape.hidden}
    if shape.delta_heads:
        extras |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), shape.delta_heads)
    config = AutoConfig.for_model(
        shape.model_type,
        hidden_size=shape.dim,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocab,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=POSITIONS,
        rms_norm_eps=EPS,
        pad_token_id=None,
        **extras,
    )
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def cache_argument(model: Any) -> str:
    """The name that this version of Transformers has for it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _LazyStack:
    """Makes an expert's matrix when it is asked for. All of them together would not fit any card as floats."""

    def __init__(self, pool: Any, rows: np.ndarray) -> None:
        self._pool, self._rows = pool, rows

    def __getitem__(self, expert: Any) -> Any:
        return self._pool[self._rows[int(expert)]]


def float_model(shape: Shape, pool: Callable[[str, int], Any]) -> Any:
    """`pool(name, cols)` gives the tensor that a matrix picks its rows from."""
    import torch

    model = empty_model(shape)
    if shape.experts:
        model.set_experts_implementation("eager")
    for name, weight in list(model.named_parameters()):
        if is_float(name, weight):
            weight.data = float_parameter(shape, name, weight.shape)
        elif weight.ndim == 3:
            path, _, attribute = name.rpartition(".")
            delattr(module := model.get_submodule(path), attribute)
            setattr(module, attribute, _LazyStack(pool(name, weight.shape[2]), stack_rows(name, weight.shape)))
        else:
            rows = pool(name, weight.shape[1])
            weight.data = rows[torch.from_numpy(picked_rows(name, len(weight))).to(rows.device)]
    return model
