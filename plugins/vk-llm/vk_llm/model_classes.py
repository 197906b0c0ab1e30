"""Which of Transformers' auto classes builds a model, and which of its modules read only pictures or sound."""

from __future__ import annotations

from typing import Any

import transformers
from transformers.models.auto import modeling_auto


def is_builtin(kind: Any) -> bool:
    """Whether Transformers has a model of this `model_type` that may continue a text."""
    return kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or _is_only_multimodal(kind)


def reads_text_with_encoder(kind: Any) -> bool:
    return kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES


def reads_speech(kind: Any) -> bool:
    return kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES


def auto_class(config: Any) -> Any:
    """A multimodal model is built whole, as it is published. Given only text, it runs only its language model."""
    if config.is_encoder_decoder:
        is_speech = not reads_text_with_encoder(config.model_type)
        return transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    if _is_only_multimodal(config.model_type) and "AutoModelForCausalLM" not in getattr(config, "auto_map", ()):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def text_modules(model: Any) -> list[Any]:
    """The decoder and the head, without any encoder of pictures or sound; or the whole of an encoder-decoder model."""
    if model.config.is_encoder_decoder:
        return [model]
    return [module for module in (model.get_decoder(), model.get_output_embeddings()) if module is not None]


def _is_only_multimodal(kind: Any) -> bool:
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return not is_causal and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
