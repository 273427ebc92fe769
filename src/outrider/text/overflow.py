"""Finds that a text has too many tokens without tokenizing all of it, which takes 170 bytes for each of its own."""

from collections.abc import Callable

_PIECE_CHARS = 4096
_SMALL_BYTES = 256 << 10  # a text of this size is always counted exactly
# What follows a text can change its last few tokens. This many are not trusted.
_UNSURE_TOKENS = 1024


class TooManyTokens(Exception):
    """A text has more than `count` tokens, which is over its limit. Whoever set the limit words the error."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


def check_beginning(text: str, most_tokens: int, count: Callable[[str], int]) -> None:
    """Raises if the text's beginning alone has too many tokens. A text that passes may still be a little too long.

    Pieces show where the limit is passed, in little memory. But each cut may add tokens, so only the count of that
    whole beginning refuses a text.
    """
    if len(text) <= _SMALL_BYTES and len(text.encode()) <= _SMALL_BYTES:
        return
    num_tokens, target = 0, most_tokens + 2 * _UNSURE_TOKENS
    for end in range(_PIECE_CHARS, len(text) - _PIECE_CHARS, _PIECE_CHARS):
        num_tokens += count(text[end - _PIECE_CHARS : end])
        if num_tokens > target:
            num_tokens = count(text[:end])
            if (sure := num_tokens - _UNSURE_TOKENS) > most_tokens:
                raise TooManyTokens(sure)
            target += target // 4  # which bounds the tries


def long_beginning(text: str, most_tokens: int, count: Callable[[str], int]) -> str:
    """The text, or a beginning of it that has its first `most_tokens` tokens, and at least one more."""
    enough = most_tokens + _UNSURE_TOKENS
    end = 8 * enough
    while end < len(text) and count(text[:end]) <= enough:
        end *= 4
    return text[:end]
