"""Keeps what a user typed from becoming a token that opens or closes a turn."""

import re
import secrets
from typing import Any

from outrider.text.tokenizer import Tokenizer

_CONTROL_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # not every tokenizer flags these as special
_THINK_TAGS = ("<think>", "</think>")  # templates look for these in an assistant's message
_ANCHOR = "\n"


class ControlTokens:
    """Tokenizes a rendered chat so that only the template's own control tokens count.

    `escape` puts a mark inside each that a user typed, the template passes it on, and `encode` cuts the text there.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.added = {tokenizer.decode([token]): token for token in tokenizer.added_token_ids}
        self.tokenizer = tokenizer
        self._mark = f"x{secrets.token_hex(12)}"  # no filter of a template rewrites it, and no user can type it
        self._anchor = self._encode(_ANCHOR)
        controls = {*tokenizer.special_tokens, *filter(_CONTROL_SHAPE.fullmatch, self.added)} - {*_THINK_TAGS}
        # A template may supply the last character itself, as in <function=NAME>.
        heads = [rf"{re.escape(t[:-1])}(?={re.escape(t[-1])}|\s*\Z)" for t in sorted(controls, key=len) if t[:-1]]
        self._heads = re.compile("|".join(heads) or "(?!)")

    def escape(self, value: Any) -> Any:
        """A copy of JSON data, with its control tokens marked."""
        match value:
            case str():
                return self._heads.sub(rf"\g<0>{self._mark}", value)
            case dict():
                return {self.escape(key): self.escape(item) for key, item in value.items()}
            case list():
                return [self.escape(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(self._mark)
        return self._encode(first) + [token for piece in others for token in self.encode_continuation(piece)]

    def encode_continuation(self, text: str) -> list[int]:
        """The token ids of text in mid-stream, without the space that SentencePiece puts before a text."""
        anchored, start = self._encode(_ANCHOR + text), len(self._anchor)
        return anchored[start:] if anchored[:start] == self._anchor else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
