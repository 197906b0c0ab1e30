"""From a model's files to its program and codec. Only a cache miss imports this, and with it torch and Transformers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vk_llm import console
from vk_llm.errors import failing_as
from vk_llm.export import compile_decoder
from vk_llm.recipe import Recipe
from vk_llm.text import Codec
from vkcore import Program, VkcoreError

DEFAULT_CONTEXT = 4096
_COMPILE_OPTIONS: dict[str, Any] = {"int4": {"quantize": "int4", "precision": "fp16"}, "none": {"precision": "fp32"}}
_CHECK_FILES = "Check that the model's files are whole."


def read_config(folder: Path, recipe: Recipe) -> Any:
    """Refuses what cannot run, before its weights are downloaded."""
    name = recipe.source.name
    transformers.logging.set_verbosity_error()
    with failing_as(f"Cannot read the config.json of {name}", "Give a model in the format of Transformers."):
        fields = json.loads((folder / "config.json").read_bytes())
        kind, has_code = fields.get("model_type"), "AutoModelForCausalLM" in (fields.get("auto_map") or {})
        is_builtin = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    _refuse_quantized(name, fields)
    if has_code and not is_builtin and not recipe.trust_remote_code:
        raise VkcoreError(f"{name} brings its own Python code. If you trust it, pass --trust-remote-code.")
    if not (is_builtin or has_code) or fields.get("is_encoder_decoder"):
        raise VkcoreError(
            f"{name} has an unsupported architecture: Transformers {transformers.__version__} knows no decoder-only "
            f"language model of type {kind!r}. Choose another model, or upgrade Transformers."
        )
    with failing_as(f"Cannot read the config.json of {name}", _CHECK_FILES):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
    _choose_own_kernels(config)
    return config


def _refuse_quantized(name: str, fields: dict[str, Any]) -> None:
    """Transformers skips a method that it does not know, and would read the stored codes as if they were weights."""
    for key, item in fields.items():
        if key in ("quantization_config", "compression_config") and item:
            method = item.get("quant_method") if isinstance(item, dict) else item
            if not method:
                method = "bitsandbytes" if item.get("load_in_4bit") or item.get("load_in_8bit") else "unnamed"
            raise VkcoreError(
                f"{name} is already quantized, by a method that is not supported: its {key} says {method!r}. "
                "Give the model's unquantized checkpoint, with --quantize int4 if you want 4-bit weights."
            )
        if isinstance(item, dict):  # the config of a part, such as the text model
            _refuse_quantized(name, item)


def _choose_own_kernels(config: Any) -> None:
    """A config can name kernels that need CUDA, or a hub repository, whose code Transformers would fetch and run."""
    for name in ("_attn_implementation", "_experts_implementation"):
        if getattr(config, name, None) not in (None, "eager", "sdpa", "batched_mm", "grouped_mm"):
            setattr(config, name, None)
    for name in getattr(config, "sub_configs", ()):
        if part := getattr(config, name, None):
            _choose_own_kernels(part)


def choose_context(config: Any, asked: int | None) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if asked and limit and asked > limit:
        raise VkcoreError(f"This model has only {limit} positions. Give a --context of at most that.")
    return asked or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)


def build(folder: Path, config: Any, context: int, recipe: Recipe) -> tuple[Program, Codec]:
    name, trust = recipe.source.name, recipe.trust_remote_code
    transformers.logging.disable_progress_bar()  # not sooner, since this also hides the hub's download bars
    with console.progress("Compiling (once for each model and options)"):
        with failing_as(f"Cannot load the tokenizer of {name}", _CHECK_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        with failing_as(f"Cannot load the weights of {name}", _CHECK_FILES):
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                dtype="auto",
                trust_remote_code=trust,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, by name
            )
        if missing := sorted(loading["missing_keys"]):
            raise VkcoreError(f"{name} lacks weights of a causal language model, such as {missing[0]}. {_CHECK_FILES}")
        if unfit := sorted(loading["mismatched_keys"]):
            raise VkcoreError(
                f"The weights of {name} do not fit its config.json, such as {unfit[0][0]}. {_CHECK_FILES}"
            )
        codec = codec_of(tokenizer, model.generation_config.eos_token_id)
        return compile_decoder(model, context=context, **_COMPILE_OPTIONS[recipe.quantize]), codec


def codec_of(tokenizer: Any, end_ids: int | list[int] | None) -> Codec:
    # Where its files are missing, Transformers makes a tokenizer that knows only special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise VkcoreError("The model has no usable tokenizer. Put its tokenizer.json in the model's folder.")
    stops = {tokenizer.eos_token_id, *(end_ids if isinstance(end_ids, list) else [end_ids])}
    template = tokenizer.chat_template
    return Codec(
        tokenizer.backend_tokenizer.to_str(),
        template.get("default") if isinstance(template, dict) else template,
        dict(tokenizer.special_tokens_map),
        sorted(stops - {None}),
    )
