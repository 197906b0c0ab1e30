"""Builds a tokenizer from a file's vocabulary, which gives the token ids that llama.cpp gives."""

from __future__ import annotations

from collections.abc import Sequence

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from vk_llm.errors import failing_as
from vk_llm.text import Codec

from vk_gguf.metadata import CURE, Metadata
from vk_gguf.word_splits import FAMILIES, Family
from vkcore import VkcoreError

_KEYS = Keys.Tokenizer
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space so
_ROLES = {"bos_token": _KEYS.BOS_ID, "eos_token": _KEYS.EOS_ID, "unk_token": _KEYS.UNK_ID, "pad_token": _KEYS.PAD_ID}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
# A file has room for few ids that end a reply, and converters seldom fill it. So these are known by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_ENDS_IF_CONTROL = {"</s>", "<eos>"}  # some vocabularies have these as ordinary text
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # for gpt-oss, <|end|> ends only a part of the reply, such as its reasoning
_KEEP_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}


def codec_of(metadata: Metadata, rows: int | None = None) -> Codec:
    """`rows` is the number of tokens that the model has embeddings for."""
    model = metadata.get(_KEYS.MODEL, str, "none")
    if model in ("none", "no_vocab"):
        raise VkcoreError(
            f"{metadata.name} has no tokenizer. Give another file, or pass token ids from Python: "
            "`vk_gguf.load_model` needs none."
        )
    if model not in ("gpt2", "llama"):
        metadata.refuse(_KEYS.MODEL, "only gpt2 (byte-level BPE) and llama (SentencePiece) are supported")
    metadata.expect(_KEYS.REMOVE_EXTRA_WS, False)
    if metadata.raw(_KEYS.PRECOMPILED_CHARSMAP):
        metadata.refuse(_KEYS.PRECOMPILED_CHARSMAP, "normalizing text so is not supported")
    tokens = metadata.array(_KEYS.LIST, (str,))
    if rows is not None and len(tokens) > rows:
        raise VkcoreError(f"{metadata.name} has {len(tokens)} tokens, but embeddings for only {rows}. {CURE}")
    stored = metadata.array(_KEYS.TOKEN_TYPE, (int,), len(tokens), [TokenType.NORMAL] * len(tokens))
    kinds = [TokenType.CONTROL if token in _ENDS else kind for token, kind in zip(tokens, stored, strict=True)]
    usual = _SENTENCEPIECE_IDS if model == "llama" else {}
    ids = {role: _token_id(metadata, key, len(tokens), usual.get(role)) for role, key in _ROLES.items()}
    special = {role: tokens[index] for role, index in ids.items() if index is not None}
    with failing_as(f"The tokenizer of {metadata.name} is damaged", CURE):
        if model == "llama":
            tokenizer, adds_bos = _sentencepiece(metadata, tokens, kinds, special.get("unk_token")), True
        else:
            family = _family(metadata)
            tokenizer, adds_bos = _byte_level(metadata, tokens, family), family.adds_bos
        tokenizer.add_tokens(_whole_tokens(metadata, tokens, kinds))
        first = ids["bos_token"] if metadata.get(_KEYS.ADD_BOS, bool, adds_bos) else None
        last = ids["eos_token"] if metadata.get(_KEYS.ADD_EOS, bool, False) else None
        tokenizer.post_processor = _surrounding(tokens, first, last)
    stops = {ids["eos_token"], *(_token_id(metadata, key, len(tokens)) for key in (_KEYS.EOT_ID, _KEYS.EOM_ID))}
    ends = _ENDS | _ENDS_IF_CONTROL
    if _HARMONY_ENDS.issubset(tokens):
        ends = (ends | _HARMONY_ENDS) - {"<|end|>"}
    stops |= {index for index, token in enumerate(tokens) if token in ends and kinds[index] == TokenType.CONTROL}
    template = metadata.get(_KEYS.CHAT_TEMPLATE, str, None)
    return Codec(tokenizer.to_str(), template, special, sorted(stop for stop in stops if stop is not None))


def _token_id(metadata: Metadata, key: str, count: int, default: int | None = None) -> int | None:
    """Converters write an id outside the vocabulary, such as -1, for a token that the model does not have."""
    return next((i for i in (metadata.get(key, int, None), default) if i is not None and 0 <= i < count), None)


def _family(metadata: Metadata) -> Family:
    name = metadata.get(_KEYS.PRE, str, "default")
    if name not in FAMILIES:
        metadata.refuse(_KEYS.PRE, "that way to cut text into words is not supported")
    return FAMILIES[name]


def _byte_level(metadata: Metadata, tokens: Sequence[str], family: Family) -> Tokenizer:
    metadata.expect(_KEYS.ADD_PREFIX, False)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [_checked_merge(merge, vocabulary) for merge in metadata.array(_KEYS.MERGES, (str,))]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family.keeps_known_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _checked_merge(merge: str, vocabulary: dict[str, int]) -> tuple[str, str]:
    """`tokenizers` may panic on a merge whose result is not a token."""
    left, _, right = merge.partition(" ")
    if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
        raise ValueError(f"the merge {merge!r:.60} does not fit its tokens")
    return left, right


def _sentencepiece(metadata: Metadata, tokens: Sequence[str], kinds: Sequence[int], unknown: str | None) -> Tokenizer:
    """SentencePiece joins any two neighbours that make a token, best score first. That is BPE with those merges."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    scores = metadata.array(_KEYS.SCORES, (float, int), len(tokens), [0] * len(tokens))
    # Of equal scores the leftmost pair wins. Only runs of spaces have them, and a longer left part comes to the same.
    ranked = sorted(
        (-scores[index], -cut, index)
        for token, index in vocabulary.items()
        if kinds[index] != TokenType.BYTE
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    merges = [(tokens[index][:-cut], tokens[index][-cut:]) for _, cut, index in ranked]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    has_prefix = metadata.get(_KEYS.ADD_PREFIX, bool, True)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * has_prefix])
    return tokenizer


def _whole_tokens(metadata: Metadata, tokens: Sequence[str], kinds: Sequence[int]) -> list[AddedToken]:
    """The tokens that are found in a text before it is cut into words."""
    # Phi-3's markers swallow the spaces after them. No key says so, and llama.cpp goes by the model's name.
    name = metadata.get(Keys.General.NAME, str, "").lower()
    strips = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in _KEEP_SPACE_AFTER,
        )
        for token, kind in zip(tokens, kinds, strict=True)
        if token and kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]


def _surrounding(tokens: Sequence[str], first: int | None, last: int | None) -> processors.TemplateProcessing:
    ends = {name: index for name, index in (("first", first), ("last", last)) if index is not None}
    return processors.TemplateProcessing(
        single=[name for name in ("first", "$A", "last") if name == "$A" or name in ends],
        special_tokens=[{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in ends.items()],
    )
