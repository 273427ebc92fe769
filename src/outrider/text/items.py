"""Turns a pooling model's texts into items: token ids that fit its context, refused or cut as the caller says."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.checks import shown
from outrider.errors import RequestError
from outrider.text.prompt_builder import check_ids, is_token_id
from outrider.text.tokenizer import Tokenizer, check_text

_TEXTS_AT_ONCE = 256  # the tokenizer takes 170 bytes for each of a text's


class Item(NamedTuple):
    """One text or pair, as the model reads it."""

    tokens: NDArray[np.int32]
    is_cut: bool = False
    first_segment: int | None = None  # how many tokens have type 0, if not all do
    unpooled: int = 0  # the first so many rows are a prompt that pooling leaves out


class ItemBuilder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, max_context: int, *, lowercases: bool = False) -> None:
        self._tokenizer, self._vocab_size, self._max_context = tokenizer, vocab_size, max_context
        self._lowercases = lowercases
        (self._opening, self._closing), _ = tokenizer.frame(1)
        self._pair_frame, self._has_second_type = tokenizer.frame(2)

    def singles(self, inputs: object, prompt: str, *, truncate: bool, pools_prompt: bool = True) -> list[Item]:
        """An input is a text, which gets the prompt and the special tokens, or token ids, which get neither."""
        sources = as_list("texts", inputs, takes_ids=True)
        unpooled = len(self._opening) + len(next(self._encode([prompt]))) if prompt and not pools_prompt else 0
        for index, source in enumerate(sources):
            with naming("input", index):
                sources[index] = prompt + check_text(source) if isinstance(source, str) else self._check_ids(source)
        encoded, items = self._encode([source for source in sources if isinstance(source, str)]), []
        for index, source in enumerate(sources):
            is_text = isinstance(source, str)
            tokens = [*self._opening, *next(encoded), *self._closing] if is_text else source
            with naming("input", index):
                if not tokens:
                    raise RequestError("It has no tokens.")
                if is_cut := len(tokens) > self._max_context:
                    check_fit(len(tokens), self._max_context, truncate=truncate)
                    closing = self._closing if tokens[len(tokens) - len(self._closing) :] == self._closing else []
                    tokens = tokens[: self._max_context - len(closing)] + closing
            items.append(Item(np.array(tokens, np.int32), is_cut, None, min(unpooled * is_text, len(tokens) - 1)))
        return items

    def pairs(self, query: object, documents: object, prompt: str, *, truncate: bool) -> list[Item]:
        """The query with each document. A cut takes from the longer of the two first."""
        question, texts = check_pairs(query, documents)
        opening, between, closing = self._pair_frame
        room, items = self._max_context - len(opening) - len(between) - len(closing), []
        first = next(self._encode([prompt + question]))
        for index, second in enumerate(self._encode(texts)):
            with naming("documents", index):
                excess = len(first) + len(second) - room
                check_fit(
                    self._max_context + excess, self._max_context, truncate=truncate, subject="With the query, it"
                )
            kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
            head = [*opening, *first[:kept], *between]
            tokens = np.array([*head, *second[: room - kept], *closing], np.int32)
            items.append(Item(tokens, excess > 0, len(head) if self._has_second_type else None))
        return items

    def _check_ids(self, source: object) -> list[int]:
        return check_ids(source, self._vocab_size, "An input must be a string or a list of token ids")

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[first : first + _TEXTS_AT_ONCE]
            yield from self._tokenizer.encode_beginnings(
                [t.lower() for t in some] if self._lowercases else some, self._max_context
            )


def as_list(name: str, values: object, *, takes_ids: bool = False) -> list[Any]:
    """A lone text, or a lone list of token ids, is a list of one."""
    if isinstance(values, str):
        return [values]
    if hasattr(values, "tolist"):  # NumPy's arrays and pandas' columns
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, bytes | str):
        raise RequestError(f"{name} must be a string or a list of strings, not {type(values).__name__}.")
    return [values] if takes_ids and values and is_token_id(values[0]) else list(values)


def check_pairs(query: object, documents: object) -> tuple[str, list[str]]:
    if not isinstance(query, str):
        raise RequestError(f"query must be a string, not {shown(query)}.")
    texts = as_list("documents", documents)
    for index, text in enumerate(texts):
        with naming("documents", index):
            check_text(text)
    return check_text(query), texts


def check_fit(count: int, max_context: int, *, truncate: bool, subject: str = "It") -> None:
    if count > max_context and not truncate:
        raise RequestError(
            f"{subject} has at least {count:,} tokens, but the context is {max_context:,}. "
            "Split the text, or set truncate to cut its end off."
        )


@contextmanager
def naming(name: str, index: int) -> Iterator[None]:
    """Says in an error which item it is about."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name}[{index}]: {error}") from None
