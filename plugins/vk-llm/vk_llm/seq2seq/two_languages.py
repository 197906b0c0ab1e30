"""Converts Marian's tokenizer, a SentencePiece model for each language and one table of ids, for `tokenizers`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, normalizers

from vkcore import VkcoreError

_LAST_RESORT = -1e4  # the score of a piece that only the target language has, far below any real score


def converted(tokenizer: Any) -> tokenizers.Tokenizer:
    """It cuts text into the source language's pieces, and spells those of both languages."""
    source = sentencepiece_model_pb2.ModelProto.FromString(Path(tokenizer.spm_files[0]).read_bytes())  # type: ignore[attr-defined]
    if tokenizer.separate_vocabs or source.trainer_spec.model_type != source.trainer_spec.UNIGRAM:
        raise VkcoreError(
            "The model's tokenizer has two vocabularies, or is not a unigram model. Choose another model."
        )
    scores = {piece.piece: piece.score for piece in source.pieces}
    pieces = [tokenizer.decoder[token] for token in range(len(tokenizer.decoder))]
    vocabulary = [(piece, scores.get(piece, _LAST_RESORT)) for piece in pieces]
    result = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, tokenizer.unk_token_id, False))
    table = source.normalizer_spec.precompiled_charsmap
    spaces = [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    result.normalizer = normalizers.Sequence([normalizers.Precompiled(table), *spaces] if table else spaces)
    result.pre_tokenizer, result.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    result.add_special_tokens(tokenizer.all_special_tokens)
    result.add_tokens([tokenizers.AddedToken(code, normalized=False) for code in tokenizer.supported_language_codes])
    end = tokenizer.eos_token
    result.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)]
    )
    return result
