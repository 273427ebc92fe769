"""Keeps what a user typed from becoming a token that opens or closes a turn."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from outrider.text.overflow import TooManyTokens
from outrider.text.tokenizer import Tokenizer

_CONTROL_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>|<\|\w+>|<\w+\|>")  # not every tokenizer flags these as special
_THINK_TAGS = ("<think>", "</think>")  # templates look for these in an assistant's message
_ANCHOR = "\n"
_MOST_EXCESS_TOKENS = 16_384  # a chat that is less far over its limit is counted exactly


class ControlTokens:
    """Tokenizes a rendered chat so that only the template's own control tokens count.

    `escape` puts a mark inside each that a user typed, the template passes it on, and `encode` cuts the text there.
    """

    def __init__(self, tokenizer: Tokenizer, also: Iterable[str] = ()) -> None:
        """`also` are control tokens that nothing else shows to be such."""
        self.added = {tokenizer.decode([token]): token for token in tokenizer.added_token_ids}
        self.tokenizer = tokenizer
        self._mark = f"x{secrets.token_hex(12)}"  # no filter of a template rewrites it, and no user can type it
        self._anchor = self._encode(_ANCHOR)
        controls = {*tokenizer.special_tokens, *also, *filter(_CONTROL_SHAPE.fullmatch, self.added)} - {*_THINK_TAGS}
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

    def encode(self, text: str, most_tokens: int | None = None, *, continues: bool = False) -> list[int]:
        """The token ids of a rendered chat. It raises `TooManyTokens` if it stops short, past `most_tokens`."""
        token_ids: list[int] = []
        for index, piece in enumerate(text.split(self._mark)):
            room = None if most_tokens is None else most_tokens - len(token_ids)
            if room is not None and room < -_MOST_EXCESS_TOKENS:
                raise TooManyTokens(len(token_ids) - 1)
            try:
                token_ids += self.encode_continuation(piece, room) if index or continues else self._encode(piece, room)
            except TooManyTokens as error:
                raise TooManyTokens(len(token_ids) + error.count) from None
        return token_ids

    def encode_continuation(self, text: str, most_tokens: int | None = None) -> list[int]:
        """The token ids of text in mid-stream, without the space that SentencePiece puts before a text."""
        anchored, start = self._encode(_ANCHOR + text, most_tokens), len(self._anchor)
        return anchored[start:] if anchored[:start] == self._anchor else self._encode(text)

    def _encode(self, text: str, most_tokens: int | None = None) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, most_tokens=most_tokens)
