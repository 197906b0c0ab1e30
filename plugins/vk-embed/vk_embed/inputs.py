"""Turns a text into token ids as sentence-transformers does, and token ids into the program's arguments."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import tokenizers
from vk_llm.errors import ContextFull
from vk_llm.text import Codec

from vk_embed.description import Description
from vkcore import VkcoreError

_TOKENS_AT_A_CUT = 1024  # cutting a text inside a word changes its last tokens, but far fewer than this


class Inputs:
    def __init__(self, codec: Codec, description: Description, context: int) -> None:
        self._codec, self._description, self._context = codec, description, context
        if len(codec.encode(description.prompt)) >= context:
            raise VkcoreError(f"A context of {context} tokens leaves no room for a text. Give a larger one.")

    def ids(self, item: str | Sequence[int] | np.ndarray, truncate: bool) -> np.ndarray:
        """Token ids are taken as they are, with no prompt and no special tokens added."""
        ids = self._encoded(self._description.prompt + item, truncate) if isinstance(item, str) else item
        if not len(ids):
            raise VkcoreError("It has no tokens. Give some text.")
        if len(ids) > self._context and not truncate:
            raise self._too_long()
        vocabulary = self._description.vocabulary
        with suppress(ValueError):  # NumPy refuses a ragged list
            array = np.asarray(ids[self._kept(self._context)])
            if array.ndim == 1 and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < vocabulary:
                return array.astype(np.int32)
        raise VkcoreError(f"Its token ids must be integers from 0 to {vocabulary - 1}. Use the model's tokenizer.")

    def padded(self, sequences: Sequence[np.ndarray], rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the mask. Padding goes on the right, where it moves no token. Spare rows hold one token."""
        ids = np.full((rows, length), self._description.padding, np.int64)
        lengths = np.ones((rows, 1), np.int64)
        for row, sequence in enumerate(sequences):
            ids[row, : len(sequence)], lengths[row] = sequence, len(sequence)
        return ids, (np.arange(length) < lengths).astype(np.int64)

    def _encoded(self, text: str, truncate: bool) -> Sequence[int]:
        """A huge text would take seconds and gigabytes, so no more of it is tokenized than is needed."""
        try:
            return self._codec.encode(text, context=self._context)
        except ContextFull:
            if not truncate:
                raise self._too_long() from None
        enough = self._context + _TOKENS_AT_A_CUT
        size = 4 * enough
        while size < len(text) and len(self._codec.encode(text[self._kept(size)])) < enough:
            size *= 4
        return self._truncating.encode_batch([text[self._kept(size)]])[0].ids

    def _too_long(self) -> ContextFull:
        return ContextFull(
            f"It has more tokens than the {self._context} that the model reads. Split it, or set truncate."
        )

    def _kept(self, count: int) -> slice:
        return slice(-count, None) if self._description.truncation_side == "left" else slice(count)

    @cached_property
    def _truncating(self) -> tokenizers.Tokenizer:
        """It keeps the special tokens at both ends."""
        tokenizer = tokenizers.Tokenizer.from_str(self._codec.tokenizer_json)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self._context, direction=self._description.truncation_side)
        return tokenizer
