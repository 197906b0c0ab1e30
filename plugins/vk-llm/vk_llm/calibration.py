"""Text to calibrate a model's quantization with. The model can sample it itself, so no data set is needed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from vk_llm.abilities import CONTEXT_SIZE, Abilities
from vk_llm.errors import failing_as
from vk_llm.inputs import step_inputs
from vk_llm.sampling import GREEDY
from vk_llm.text import Codec
from vkcore import VkcoreError

_TEXTS, _LENGTH = 64, 128  # Many short texts are quickest, as each step reads all the weights once.
_CHAT_EVERY = 4
_REPORT_EVERY = 16


def sample_text(model: Any, codec: Codec | None, progress: Callable[[str], object] | None = None) -> list[list[int]]:
    """Token ids for `compile_decoder(calibration=...)`. They are the same each time.

    Each text begins with a random token, or as a conversation if `codec` has a chat template.
    """
    generator = torch.Generator().manual_seed(0)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = min(_LENGTH, positions) if isinstance(positions, int) and positions > 0 else _LENGTH
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, (_TEXTS, length), generator=generator)
    is_given = torch.zeros_like(tokens, dtype=torch.bool)
    start, chat = (codec.encode(""), _chat_opening(codec)) if codec else ([], [])
    for row in range(_TEXTS):
        opening = chat if chat and row % _CHAT_EVERY == 0 else [*start, int(tokens[row, 0])]
        opening = opening[: max(1, length // 2)]
        tokens[row, : len(opening)], is_given[row, : len(opening)] = torch.tensor(opening), True

    cache, name = None, "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for position in range(1, length):
        if progress and position % _REPORT_EVERY == 1:
            progress(f"sampling text, {100 * position // length}%")
        with failing_as("The model cannot sample text to calibrate with", "Leave out --calibrate."), torch.no_grad():
            result = model(input_ids=tokens[:, position - 1 : position], use_cache=True, **{name: cache})
        cache = next((item for item in result.values() if isinstance(item, cache_utils.Cache)), None)
        drawn = _draw(result.logits[:, -1], generator)
        tokens[:, position] = torch.where(is_given[:, position], tokens[:, position], drawn)
    return tokens.tolist()


def checked_texts(calibration: Any, vocabulary: int) -> list[np.ndarray]:
    usage = "calibration takes a list of texts, each a list of token ids"
    if not isinstance(calibration, Iterable) or isinstance(calibration, str | bytes):
        raise VkcoreError(f"{usage}, not a {type(calibration).__name__}.")
    with failing_as("Cannot read the texts to calibrate with", f"{usage}."):
        texts = [np.asarray(text) for text in calibration]
    if not texts or not all(text.ndim == 1 and text.size and text.dtype.kind in "iu" for text in texts):
        raise VkcoreError(f"{usage}. Give at least one, and none that is empty.")
    if not all(text.min() >= 0 and text.max() < vocabulary for text in texts):
        raise VkcoreError(f"calibration has token ids outside 0 to {vocabulary - 1}. Use this model's tokenizer.")
    return [text.astype(np.int64) for text in texts]


def step_calls(texts: list[np.ndarray], abilities: Abilities) -> Iterator[dict[str, Any]]:
    """The arguments of calls that read the texts. Each call starts a sequence, so a long text is cut into several."""
    for text in texts:
        for start in range(0, len(text), abilities.chunk):
            tokens = text[None, start : start + abilities.chunk]
            inputs = step_inputs(tokens, 0, GREEDY, tokens.size if abilities.pads else None)
            call: dict[str, Any] = dict(zip(("tokens", "use_sampled", "control"), inputs, strict=True))
            if abilities.steady_length:
                call["text_length"] = np.array(tokens.size, np.int64)
            if abilities.min_context < abilities.max_context:  # Attending to a long and empty cache wastes time.
                call[CONTEXT_SIZE] = max(tokens.size, abilities.min_context)
            yield call


def _chat_opening(codec: Codec) -> list[int]:
    """The tokens that come before a user's first words. The model then makes up both sides."""
    if not codec.chat_template:
        return []
    try:
        one, other = (codec.encode_chat([{"role": "user", "content": text}]) for text in ("a", "b"))
    except VkcoreError:
        return []  # A model with a broken template still takes raw prompts.
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _draw(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A token for each row. `torch.multinomial` is far slower, as it draws a number for every candidate."""
    sums = logits.float().softmax(-1).cumsum(-1)
    if not sums[:, -1].isfinite().all():
        raise VkcoreError("The model gave logits that are not finite while sampling text. Check its weights.")
    return torch.searchsorted(sums, torch.rand(len(sums), 1, generator=generator) * sums[:, -1:])[:, 0]
