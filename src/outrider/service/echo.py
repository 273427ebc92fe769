"""Spells a prompt out token by token, for a caller that wants it back."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider.backends import Logprobs
from outrider.errors import RequestError
from outrider.text import Tokenizer

_CUES = (b":", b"?", b"\n")
_LONGEST_CHOICE_TOKENS = 256
_MOST_ENTRIES = 1 << 22  # each takes about 300 bytes on its way to the caller


class PromptToken(NamedTuple):
    id: int
    data: bytes  # it may be part of a character
    offset: int  # in the echo's text, in characters
    score: Logprobs | None  # None for a prompt's first token, or if the request does not ask


class Echo(NamedTuple):
    """A prompt, for a reader that has no tokenizer."""

    text: str
    tokens: list[PromptToken]
    rivals: dict[int, bytes]  # the bytes of each id that is among a token's likeliest


def check_echo_size(num_tokens: int, num_top: int) -> None:
    """`num_tokens` counts the prompts of all choices."""
    if num_tokens * (1 + num_top) > _MOST_ENTRIES:
        raise RequestError(
            f"The prompts' tokens and their likeliest rivals would make over {_MOST_ENTRIES:,} entries. "
            "Send fewer prompts, or lower n or the count of logprobs."
        )


def spell_prompt(tokenizer: Tokenizer, text: str | None, token_ids: list[int], scores: Sequence[Logprobs]) -> Echo:
    """`text` is what the prompt was given as, if that was a text. A token that the tokenizer added has no width."""

    def spell(token_id: int, *, opens_text: bool = False) -> bytes:
        return tokenizer.token_bytes.get(token_id, opens_text=opens_text) or b""

    first = 0 if text is None else len(tokenizer.frame(1)[0][0])
    text = tokenizer.decode(token_ids) if text is None else text
    tokens, offset = [], 0
    for index, token_id in enumerate(token_ids):
        data, score = spell(token_id, opens_text=index == first), scores[index - 1] if scores and index else None
        tokens.append(PromptToken(token_id, data, min(offset, len(text)), score))
        offset += count_characters(data) * (index >= first)
    rivals = {rival for score in scores for rival, _ in score.top}
    return Echo(text, tokens, {rival: spell(rival) for rival in rivals})


def count_characters(data: bytes) -> int:
    """How many characters begin in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def find_cue(tokenizer: Tokenizer, token_ids: list[int]) -> tuple[int, ...]:
    """The position of the last token that may end a question, as in "Answer:". The other choices resume there."""
    positions = range(len(token_ids) - 1)[: -_LONGEST_CHOICE_TOKENS - 1 : -1]
    spelled = ((at, tokenizer.token_bytes.get(token_ids[at], opens_text=False) or b"") for at in positions)
    return next(((at,) for at, data in spelled if data.endswith(_CUES)), ())
