"""Drops the spaces ahead of punctuation, as `clean_up_tokenization_spaces` does in Transformers."""

_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED = "".join({character for spaced in _SPACED for character in spaced[:-1]})


class TidySpaces:
    """For a text that comes in pieces."""

    def __init__(self) -> None:
        self._held = ""

    def add(self, piece: str) -> str:
        """The text that no later piece can change."""
        text = self._held + piece
        cut = text.find(" ", len(text.rstrip(_UNFINISHED)))
        text, self._held = (text, "") if cut < 0 else (text[:cut], text[cut:])
        return _tidied(text)

    def finish(self) -> str:
        held, self._held = self._held, ""
        return _tidied(held)


def _tidied(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
