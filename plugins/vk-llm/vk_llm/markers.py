"""Keeps the text of users from posing as a chat template's markers, such as `<|im_end|>`.

Before the template runs, a rare character is put as a flag before each character of the users' text that could open or
close a marker. Flags survive whatever the template does to that text, be it trimming, splitting or joining. A marker
in the result is the template's own only if it holds no flag.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from vkcore import VkcoreError

# Rare ideographs. They are printable, so that `repr` keeps them, and have no case.
_FLAGS = range(0x20000, 0x2A6D7)
_FLAG_TRIES = 64
_LOOKS_LIKE_MARKER = re.compile(r"<\W[^<>]*\w[^<>]*\W>")  # a template may assemble these, as in '<|' + role + '|>'
_SPLIT_AT = re.compile(r"""\.r?split\(\s*['"]([^'"\\]{3,})['"]""")


def choose_flag(text: str) -> str:
    """A character that `text` does not hold."""
    for _ in range(_FLAG_TRIES):
        if (flag := chr(secrets.choice(_FLAGS))) not in text:
            return flag
    raise VkcoreError("The messages hold nearly every character of CJK Extension B. Leave some out.")


class Markers:
    """The special tokens of a tokenizer, and the other added tokens that its template writes."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self.texts = {
            token: added.content
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if added.special or _is_marker(added.content, template)
        }
        texts = set(self.texts.values())
        ends = {end for text in texts for end in (text[0], text[-1]) if not (end.isalnum() or end.isspace())}
        risky = "|".join(map(re.escape, sorted(ends | {text for text in texts if text[0] not in ends}))) or "(?!)"
        self._risky = re.compile(f"(?={risky})")
        self._separators = re.compile(f"({'|'.join(map(re.escape, _SPLIT_AT.findall(template))) or '(?!)'})")

    def flagged(self, value: Any, flag: str) -> Any:
        """A copy of a JSON value, with flags in its strings."""
        if isinstance(value, str):
            return self._risky.sub(flag, value)
        if isinstance(value, Mapping):
            return {self.flagged(key, flag): self.flagged(item, flag) for key, item in value.items()}
        return [self.flagged(item, flag) for item in value] if isinstance(value, list | tuple) else value

    def flagged_message(self, message: Mapping[str, Any], flag: str) -> dict[str, Any]:
        """A template that splits the assistant's earlier turns, as at `</think>`, must still find its separators."""
        copy, content = self.flagged(message, flag), message.get("content")
        if message.get("role") == "assistant" and isinstance(content, str):
            parts = self._separators.split(content)
            parts[::2] = self.flagged(parts[::2], flag)
            copy["content"] = "".join(parts)
        return copy

    def ids(self, pieces: Sequence[str], encoding: tokenizers.Encoding) -> list[int]:
        """Corrects the `encoding` of a text that had a flag between each two of its `pieces`."""
        text, flags = "".join(pieces), list(accumulate(map(len, pieces[:-1])))
        ids = encoding.ids
        spans = ((token, encoding.token_to_chars(at)) for at, token in enumerate(ids) if token in self.texts)
        found = [(token, *(span or (0, 0))) for token, span in spans]
        genuine = [
            (token, start, end)
            for token, start, end in found
            # A normalizer may make a marker of other characters, which have no flags.
            if self.texts[token] in text[start:end] and bisect_left(flags, start) == bisect_left(flags, end)
        ]
        return ids if len(genuine) == len(found) else self._with_only(genuine, text)

    def _with_only(self, markers: Sequence[tuple[int, int, int]], text: str) -> list[int]:
        """Tokenizes the text with no markers but these, each a token with its start and end."""
        plain, secret, originals = self._plain
        starts, ends = [0, *(end for _, _, end in markers)], [*(start for _, start, _ in markers), len(text)]
        text = secret.join(text[start:end] for start, end in zip(starts, ends, strict=True))
        encoding = plain.encode_batch([text], add_special_tokens=False)[0]
        stand_in, wanted, ids = plain.token_to_id(secret), iter(markers), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token == stand_in:
                ids.append(next(wanted)[0])
            elif token in originals:
                ids.append(originals[token])
            elif token in self.texts and self.texts[token] in self._normalized(text[start:end]):
                # Some vocabularies also hold their markers as ordinary pieces.
                ids += [piece.id for character in self.texts[token] for piece in plain.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    def _normalized(self, text: str) -> str:
        return self._tokenizer.normalizer.normalize_str(text) if self._tokenizer.normalizer else text

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, str, dict[int | None, int]]:
        """A tokenizer with one secret token in place of all markers, that secret, and its added tokens' true ids."""
        plain, secret = tokenizers.Tokenizer(self._tokenizer.model), f"<{secrets.token_hex(16)}>"
        plain.normalizer, plain.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        kept = {token: added[token] for token in sorted(added) if token not in self.texts}
        plain.add_tokens([*kept.values(), tokenizers.AddedToken(secret, normalized=False)])
        return plain, secret, {plain.token_to_id(added.content): token for token, added in kept.items()}


def _is_marker(text: str, template: str) -> bool:
    """Runs of spaces and plain words are added tokens in some vocabularies, and any template may hold them."""
    is_used = text in template and not text.isalnum() and any(character.isalnum() for character in text)
    return is_used or bool(_LOOKS_LIKE_MARKER.fullmatch(text))
