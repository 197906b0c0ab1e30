"""How each family of byte-level tokenizers cuts text into words. A file only names its family."""

from dataclasses import dataclass

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}|{_SIGNS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Family:
    patterns: tuple[str, ...]  # each one cuts the pieces that the one before left
    keeps_known_words: bool = False  # a word in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


_NAMES = {
    "default": Family((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": Family((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Family((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Family((_by_letters(_THREE_DIGITS),), keeps_known_words=True, adds_bos=True),
    "dbrx smaug-bpe": Family((_by_letters(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Family((_by_letters(_DIGIT),)),
    "qwen35": Family((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken": Family((_by_case(_DIGIT),), keeps_known_words=True, adds_bos=True),
    "gpt-4o llama4": Family((_by_case(_THREE_DIGITS, f"{_ENDINGS}?"),)),
    "deepseek-coder": Family(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
}
FAMILIES = {name: family for names, family in _NAMES.items() for name in names.split()}
