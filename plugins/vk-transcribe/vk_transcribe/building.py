"""Compiles a speech model's files. vk-llm's cache calls `read_config` and `build` if it does not hold the model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from vk_llm import building, console
from vk_llm.entries import Built
from vk_llm.errors import CHECK_FILES, failing_as
from vk_llm.recipe import Recipe
from vk_llm.seq2seq.export import check, compile_step
from vk_llm.seq2seq.step import Seq2SeqStep

import vkcore
from vk_transcribe.description import Description, Sound, Tokens
from vk_transcribe.rules import SpeechRules
from vkcore import VkcoreError

_CURE = "Give a Whisper model in the format of Transformers, such as openai/whisper-small."


def read_config(folder: Path, recipe: Recipe) -> Any:
    """The model's config. A model that cannot run is refused here, before its weights are downloaded."""
    name = recipe.source.name
    transformers.logging.set_verbosity_error()
    with failing_as(f"Cannot read the config.json of {name}", _CURE):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not all(hasattr(config, size) for size in ("num_mel_bins", "max_source_positions", "max_target_positions")):
        raise VkcoreError(f"{name} is a model of type {config.model_type!r}, which cannot transcribe here. {_CURE}")
    if getattr(config, "quantization_config", None):
        raise VkcoreError(f"{name} is a quantized checkpoint. Give one with float weights, and use --quantize.")
    building.choose_own_kernels(config)
    _describe_files(folder, config, name)
    return config


def build(folder: Path, config: Any, recipe: Recipe) -> Built:
    name, default_precision = recipe.source.name, "fp32" if recipe.quantize == "none" else "fp16"
    transformers.logging.disable_progress_bar()
    with console.stages(building.COMPILING) as begin:
        begin("reading the checkpoint")
        with failing_as(f"Cannot load the tokenizer of {name}", CHECK_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        with failing_as(f"Cannot load the weights of {name}", CHECK_FILES):
            model = building.load_floats(folder, config, recipe)
        description = _describe_files(folder, config, name)
        codec = building.codec_of(tokenizer, description.tokens.end)
        options = {"precision": recipe.precision or default_precision, "progress": begin}
        options |= {} if recipe.quantize == "none" else {"quantize": recipe.quantize}
        program = compile_speech(model, description, **options)
    return Built(program, codec, config.max_target_positions, default_precision)


def describe(config: Any, settings: Any, extractor: Any) -> Description:
    """`settings` is a generation config, and `extractor` a feature extractor."""
    window, filters = extractor.nb_max_frames, extractor.mel_filters.tolist()
    if len(filters[0]) != config.num_mel_bins:
        raise ValueError(f"it makes {len(filters[0])} mels and the model reads {config.num_mel_bins}")
    tick = window // config.max_source_positions
    sound = Sound(extractor.sampling_rate, extractor.n_fft, extractor.hop_length, window, tick, filters)
    is_multilingual, end = getattr(settings, "is_multilingual", True), settings.eos_token_id
    languages = {name.strip("<|>"): token for name, token in settings.lang_to_id.items()} if is_multilingual else {}
    tasks = settings.task_to_id if is_multilingual else {}
    end = min(end) if isinstance(end, list) else end
    return Description(
        sound, Tokens(settings.decoder_start_token_id, end, settings.no_timestamps_token_id, languages, tasks)
    )


def compile_speech(model: Any, description: Description, **options: Any) -> vkcore.Program:
    """A program for a float32 model, with the methods `encode` and `decode`. `options` go to `vkcore.compile`."""
    shape, context = (1, model.config.num_mel_bins, description.sound.window), model.config.max_target_positions
    example = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with failing_as(f"{type(model).__name__} does not run on its own spectrogram", CHECK_FILES):
        step = Seq2SeqStep(model, example, context, SpeechRules(model.generation_config, description.tokens))
    check(step, example, (example,))
    return compile_step(step, (example,), [(context, context)], options | {"metadata": description.as_metadata()})


def _describe_files(folder: Path, config: Any, name: str) -> Description:
    cure = "Copy generation_config.json and preprocessor_config.json from the Whisper model that it was tuned from."
    with failing_as(f"Cannot read how {name} hears and writes", cure):
        settings = transformers.GenerationConfig.from_pretrained(folder)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        return describe(config, settings, extractor)
