"""Compiles a sentence-transformers model. vk-llm's cache calls `read_config` and `build` if it does not hold it.

The program is the library's own chain of modules, so pooling, dense layers and normalisation are the model's.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from vk_llm import building, console
from vk_llm.abilities import Abilities
from vk_llm.engine.layout import Layout
from vk_llm.entries import Built
from vk_llm.errors import CHECK_FILES, failing_as
from vk_llm.recipe import Recipe

import vkcore
from vk_embed.description import MAX_ROWS, Description
from vk_embed.inputs import Inputs
from vk_embed.source import modules_of
from vkcore import VkcoreError

_DEFAULT_CONTEXT = 8192  # attention's mask grows with the square of this
_LEAST_CONTEXT = 8
_TRIAL_TEXTS = [" Two Größen, and 3 more. ", "a"]
_CURE = "Give a sentence-transformers model that embeds text with a Transformer."


class Pipeline(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        features = self.model({"input_ids": ids, "attention_mask": mask})
        return features["sentence_embedding"][:, : self.model.truncate_dim]


def read_config(folder: Path, recipe: Recipe) -> Any:
    """The Transformer's config. A model that cannot run is refused here, before its weights are downloaded."""
    name, modules = recipe.source.name, modules_of(folder)
    transformers.logging.set_verbosity_error()
    if not recipe.trust_remote_code and not all(kind.startswith("sentence_transformers.") for kind, _ in modules):
        raise VkcoreError(f"{name} brings its own Python code. If you trust it, pass --trust-remote-code.")
    with failing_as(f"Cannot read the configuration of {name}", _CURE):
        settings = folder / "config_sentence_transformers.json"
        kind = json.loads(settings.read_bytes()).get("model_type") if settings.is_file() else None
        if kind not in (None, "SentenceTransformer"):
            raise VkcoreError(f"{name} is a {kind}, which gives no dense vector for a text. {_CURE}")
        fields = json.loads((folder / "config.json").read_bytes())
        is_builtin = fields.get("model_type") in transformers.CONFIG_MAPPING
        if fields.get("auto_map") and not (is_builtin or recipe.trust_remote_code):
            raise VkcoreError(f"{name} brings its own Python code. If you trust it, pass --trust-remote-code.")
        if fields.get("quantization_config"):
            raise VkcoreError(f"{name} is a quantized checkpoint. Give one with float weights, and use --quantize.")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=recipe.trust_remote_code)
    building.choose_own_kernels(config)
    return config


def build(folder: Path, config: Any, recipe: Recipe) -> Built:
    name, default_precision = recipe.source.name, "fp32" if recipe.quantize == "none" else "fp16"
    transformers.logging.disable_progress_bar()
    with console.stages(building.COMPILING) as begin:
        begin("reading the checkpoint")
        with failing_as(f"Cannot load {name}", CHECK_FILES):
            model = _load(folder, config, recipe.trust_remote_code)
            codec, longest = building.codec_of(model.tokenizer, None), int(model.max_seq_length)
        if recipe.context and not _LEAST_CONTEXT <= recipe.context <= longest:
            raise VkcoreError(f"{name} reads up to {longest} tokens. Give a --context from {_LEAST_CONTEXT} to that.")
        default_context = min(longest, _DEFAULT_CONTEXT)
        longest = max(default_context, recipe.context or 0)
        with failing_as(f"{name} does not embed a text", _CURE):
            description, pipeline = _describe(model), Pipeline(model)
            example = _checked_example(pipeline, Inputs(codec, description, longest), longest, name)
        axes = {0: torch.export.Dim("batch", max=MAX_ROWS), 1: torch.export.Dim("length", min=2, max=longest)}
        metadata = Abilities(longest, True, _LEAST_CONTEXT, longest).as_metadata() | description.as_metadata()
        options: dict[str, Any] = {} if recipe.quantize == "none" else {"quantize": recipe.quantize}
        program = vkcore.compile(
            pipeline,
            example,
            dynamic_shapes=(axes, axes),
            precision=recipe.precision or default_precision,
            metadata=metadata | Layout(description.vocabulary).as_metadata(),
            progress=begin,
            **options,
        )
    return Built(program, codec, default_context, default_precision)


def _load(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": config._attn_implementation}
    model: Any = SentenceTransformer(
        str(folder), device="cpu", local_files_only=True, trust_remote_code=trust_remote_code, model_kwargs=options
    )
    model.transformers_model.config.use_cache = False
    return model.float().eval().requires_grad_(False)


def _describe(model: Any) -> Description:
    return Description(
        dimensions=len(model.encode(_TRIAL_TEXTS[0], show_progress_bar=False)),
        vocabulary=model.transformers_model.get_input_embeddings().num_embeddings,
        padding=model.tokenizer.pad_token_id or 0,
        prompt=model.prompts.get(model.default_prompt_name) or "",
        truncation_side=model.tokenizer.truncation_side,
    )


def _checked_example(pipeline: Pipeline, inputs: Inputs, longest: int, name: str) -> tuple[torch.Tensor, ...]:
    """Texts will be tokenized and padded without the library. This makes sure that the vectors stay the same."""
    sequences = [inputs.ids(text, truncate=True) for text in _TRIAL_TEXTS]
    length = min(max(map(len, sequences)) + 3, longest)
    example = tuple(map(torch.from_numpy, inputs.padded(sequences, len(sequences) + 1, length)))
    expected = pipeline.model.encode(_TRIAL_TEXTS, batch_size=1, show_progress_bar=False)
    if not np.abs(pipeline(*example)[:-1].numpy() - expected).max() <= 1e-3 * np.abs(expected).max():
        raise VkcoreError(
            f"{name} is not supported: its vectors depend on padding, or on more than a text's own tokens, as with a "
            "chat template or a prompt that pooling leaves out. Choose another model."
        )
    return example
