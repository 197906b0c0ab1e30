"""Compiles a model's files into a program and a codec.

This module imports torch and Transformers, so it is imported only when the cache does not hold the model.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from vk_llm import console, model_classes
from vk_llm.checkpoints import CheckpointReader, reader_for
from vk_llm.engine_export import compile_engine
from vk_llm.entries import Built
from vk_llm.errors import CHECK_FILES, ContextTooLong, failing_as
from vk_llm.formats import StoredModel
from vk_llm.recipe import MAX_CONTEXT, Recipe
from vk_llm.seq2seq.export import compile_seq2seq
from vk_llm.stacks import stacks_in_files
from vk_llm.text import Codec
from vkcore import VkcoreError

DEFAULT_CONTEXT = 4096
COMPILING = "Compiling (once for each model and options)"


def read_config(folder: Path, recipe: Recipe) -> Any:
    """The model's config. A model that cannot run is refused here, before its weights are downloaded."""
    name = recipe.source.name
    transformers.logging.set_verbosity_error()
    cure = "Give a model in the format of Transformers. For GGUF, give FILE.gguf or OWNER/NAME:Q4_K_M."
    with failing_as(f"Cannot read the config.json of {name}", cure):
        fields = json.loads((folder / "config.json").read_bytes())
        kind, has_code = fields.get("model_type"), "AutoModelForCausalLM" in (fields.get("auto_map") or {})
        is_builtin = model_classes.is_builtin(kind)
    reader_for(name, fields)
    if has_code and not is_builtin and not recipe.trust_remote_code:
        raise VkcoreError(f"{name} brings its own Python code. If you trust it, pass --trust-remote-code.")
    with failing_as(f"Cannot read the config.json of {name}", CHECK_FILES):
        is_known = is_builtin or has_code or model_classes.reads_text_with_encoder(kind)
        config = is_known and transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=recipe.trust_remote_code
        )
    has_encoder = config and config.is_encoder_decoder
    if has_encoder and not model_classes.reads_text_with_encoder(kind) and model_classes.reads_speech(kind):
        raise VkcoreError(f"{name} reads speech, not text. Use `vkcore transcribe`, which vk-transcribe adds.")
    if not (model_classes.reads_text_with_encoder(kind) if has_encoder else is_builtin or has_code):
        raise VkcoreError(
            f"{name} has an unsupported architecture: Transformers {transformers.__version__} knows no "
            f"language model of type {kind!r}. Choose another model, or upgrade Transformers."
        )
    if has_encoder and (recipe.calibrate or fields.get("quantization_config")):
        raise VkcoreError(f"{name} has an encoder, so it needs float weights and no --calibrate. Use only --quantize.")
    choose_own_kernels(config)
    return config


def choose_own_kernels(config: Any) -> None:
    """Drops kernels that the config names if they need CUDA, or are code that Transformers would fetch and run."""
    for name in ("_attn_implementation", "_experts_implementation"):
        if getattr(config, name, None) not in (None, "eager", "sdpa", "batched_mm", "grouped_mm"):
            setattr(config, name, None)
    for name in getattr(config, "sub_configs", ()):
        if part := getattr(config, name, None):
            choose_own_kernels(part)


def check_context(config: Any, asked: int | None) -> None:
    if asked and asked > _longest_context(config):
        raise VkcoreError(f"This model has only {_positions(config)} positions. Give a --context of at most that.")


def _positions(config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else MAX_CONTEXT


def _longest_context(config: Any) -> int:
    """A `dynamic` rotary embedding stretches to any length."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return MAX_CONTEXT if rope.get("rope_type") == "dynamic" else _positions(config)


def checkpoint_reader(folder: Path, recipe: Recipe) -> CheckpointReader | None:
    return reader_for(recipe.source.name, json.loads((folder / "config.json").read_bytes()))


def build(folder: Path, config: Any, recipe: Recipe) -> Built:
    name, trust = recipe.source.name, recipe.trust_remote_code
    transformers.logging.disable_progress_bar()  # this also hides the hub's download bars, so it comes after them
    with console.stages(COMPILING) as begin:
        begin("reading the checkpoint")
        with failing_as(f"Cannot load the tokenizer of {name}", CHECK_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        reader = checkpoint_reader(folder, recipe)
        with failing_as(f"Cannot load the weights of {name}", CHECK_FILES):
            model = reader.load(folder, config, trust) if reader else load_floats(folder, config, recipe)
            if reader and (folder / "generation_config.json").exists():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        codec = codec_of(tokenizer, model.generation_config.eos_token_id)
        if config.is_encoder_decoder:
            # The tokenizer is tried, since Transformers overrules clean_up_tokenization_spaces for some.
            codec.tidies_spaces = " ," not in tokenizer.decode(tokenizer.encode("a , a", add_special_tokens=False))
        return _compile(model, codec, reader is not None, "fp16" if reader else "fp32", recipe, begin)


def build_stored(stored: StoredModel, recipe: Recipe) -> Built:
    """Compiles a model that a plugin reads from its own file format."""
    transformers.logging.set_verbosity_error()
    check_context(stored.config, recipe.context)
    codec = stored.codec()
    for note in stored.notes:
        console.note(note)
    with (
        failing_as(f"Cannot load the weights of {recipe.source.name}", CHECK_FILES),
        console.progress("Reading the weights") as advance,
    ):
        model = stored.load(advance)
    with console.stages(COMPILING) as begin:
        return _compile(model, codec, stored.is_quantized, stored.precision, recipe, begin)


def load_floats(folder: Path, config: Any, recipe: Recipe) -> Any:
    name = recipe.source.name
    with stacks_in_files():
        model, loading = model_classes.auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype="float32" if config.is_encoder_decoder else "auto",
            trust_remote_code=recipe.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the error below can name the weight
        )
    if missing := sorted(loading["missing_keys"]):
        kind = "an encoder-decoder" if config.is_encoder_decoder else "a causal language"
        raise VkcoreError(f"{name} lacks weights of {kind} model, such as {missing[0]}. {CHECK_FILES}")
    if unfit := sorted(loading["mismatched_keys"]):
        raise VkcoreError(f"The weights of {name} do not fit its config.json, such as {unfit[0][0]}. {CHECK_FILES}")
    return model


def _compile(
    model: Any, codec: Codec, is_quantized: bool, own_precision: str, recipe: Recipe, begin: Callable[[str], None]
) -> Built:
    if recipe.lora:
        from vk_llm.lora import apply_adapter

        begin("applying the adapter")
        apply_adapter(model, recipe.lora)
    default_precision = own_precision if recipe.quantize == "none" else "fp16"
    precision, longest = recipe.precision or default_precision, _longest_context(model.config)
    options: dict[str, Any] = {"precision": precision, "max_context": longest, "progress": begin}
    if recipe.quantize != "none" and is_quantized:
        console.note(f"The weights are already quantized, so --quantize {recipe.quantize} leaves them as they are.")
    elif recipe.quantize != "none":
        options["quantize"] = recipe.quantize
        if recipe.calibrate:
            from vk_llm.calibration import sample_text

            options["calibration"] = sample_text(model, codec, begin)
    default_context = min(DEFAULT_CONTEXT, _positions(model.config))
    if model.config.is_encoder_decoder:
        program = compile_seq2seq(model, context=recipe.context or default_context, **options)
        return Built(program, codec, default_context, default_precision)
    options["is_for_one"] = recipe.parallel == 1
    try:
        program = compile_engine(model, context=recipe.context or default_context, **options)
    except ContextTooLong as error:
        if recipe.context:
            raise
        program, default_context = compile_engine(model, context=error.limit, **options), error.limit
    return Built(program, codec, default_context, default_precision)


def codec_of(tokenizer: Any, end_ids: int | list[int] | None) -> Codec:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if hasattr(tokenizer, "spm_source"):
        from vk_llm.seq2seq.two_languages import converted

        with failing_as("Cannot read the model's SentencePiece files", CHECK_FILES):
            backend = converted(tokenizer)
    # Where its files are missing, Transformers makes a tokenizer that knows only special tokens.
    if backend is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise VkcoreError("The model has no usable tokenizer. Put its tokenizer.json in the model's folder.")
    stops = {tokenizer.eos_token_id, *(end_ids if isinstance(end_ids, list) else [end_ids])}
    template = tokenizer.chat_template
    return Codec(
        backend.to_str(),
        template.get("default") if isinstance(template, dict) else template,
        dict(tokenizer.special_tokens_map),
        sorted(stops - {None}),
    )
