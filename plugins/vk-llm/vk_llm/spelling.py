"""The bytes that each token stands for."""

import json
import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_NEIGHBOUR = "a"


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    visible = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return visible | {chr(256 + index): byte for index, byte in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


class Spelling(dict[int, bytes]):
    """Maps a token to its bytes in the middle of a text. An id that the tokenizer lacks has none.

    Entries are worked out when they are first asked for, so a short reply does not pay for a large vocabulary.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": None}
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        self._is_byte_level, self._has_byte_tokens = "ByteLevel" in steps, "ByteFallback" in steps
        self._decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        self._head = len(self._decode([_NEIGHBOUR]))
        self._tail = len(self._decode([_NEIGHBOUR, _NEIGHBOUR])) - self._head

    def __missing__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if self._is_byte_level:
            is_literal = token in self._added or not all(character in _BYTE_OF for character in piece)
            spelled = piece.encode() if is_literal else bytes(_BYTE_OF[character] for character in piece)
        elif self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            spelled = bytes.fromhex(byte[1])
        else:  # decoders treat the first and the last token of a text differently
            spelled = self._decode([_NEIGHBOUR, piece, _NEIGHBOUR])[self._head : -self._tail].encode()
        self[token] = spelled
        return spelled

    def opening(self, token: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece and WordPiece drop a space."""
        spelled = self[token]
        if self._is_byte_level or not spelled.startswith(b" "):
            return spelled
        return self._decode([self._tokenizer.id_to_token(token) or "", _NEIGHBOUR])[: -self._tail].encode()
