"""The model's texts and their hidden states, in one file that only grows."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from outrider import host

_HEADER = struct.Struct("<QII?")  # the checksum of the rest, tokens, prompt tokens, whether it is held out
_CHECKSUM_BYTES = 8
_LARGEST_F16 = 65504


@dataclass(frozen=True)
class Text:
    """One prompt and its reply, in the corpus."""

    tokens: NDArray[np.int32]
    prompt_tokens: int
    is_held_out: bool
    hidden_offset: int  # in the file


def to_f16(hidden: NDArray[np.floating[Any]]) -> NDArray[np.float16]:
    """A copy of hidden states, as the file holds them."""
    return hidden.clip(-_LARGEST_F16, _LARGEST_F16).astype("<f2")


class Corpus:
    """The file of texts and hidden states. A text that a kill cut short is dropped when it is next opened."""

    def __init__(self, path: Path, width: int) -> None:
        self.training: list[Text] = []
        self.held_out: list[Text] = []
        self.size_bytes = self.num_tokens = 0
        self._width = width
        self._file = host.open_private(path)
        end = os.fstat(self._file).st_size
        while len(header := host.read_at(self._file, _HEADER.size, self.size_bytes)) == _HEADER.size:
            checksum, num_tokens, _, _ = _HEADER.unpack(header)
            record = host.read_at(self._file, min(self.bytes_for(num_tokens), end - self.size_bytes), self.size_bytes)
            if xxh3_64_intdigest(record[_CHECKSUM_BYTES:]) != checksum:
                break
            self._index(record)
        os.ftruncate(self._file, self.size_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._file)

    @property
    def has_both_kinds(self) -> bool:
        return bool(self.training and self.held_out)

    def count_tokens(self, vocab_size: int) -> NDArray[np.intp]:
        """How often each id occurs in the training texts."""
        return np.bincount(np.concatenate([text.tokens for text in self.training]), minlength=vocab_size)

    def bytes_for(self, num_tokens: int) -> int:
        return _HEADER.size + num_tokens * (4 + 2 * self._width)

    def add(
        self, tokens: list[int], hidden: NDArray[np.floating[Any]], prompt_tokens: int, *, is_held_out: bool
    ) -> None:
        body = _HEADER.pack(0, len(tokens), prompt_tokens, is_held_out)[_CHECKSUM_BYTES:]
        body += np.array(tokens, "<i4").tobytes() + to_f16(hidden).tobytes()
        record = xxh3_64_intdigest(body).to_bytes(_CHECKSUM_BYTES, "little") + body
        host.write_at(self._file, record, self.size_bytes)
        self._index(record)

    def hidden(self, text: Text, rows: range) -> NDArray[np.float16]:
        values = np.empty((len(rows), self._width), "<f2")
        offset = text.hidden_offset + 2 * self._width * rows.start
        host.read_into(self._file, values.reshape(-1).view(np.uint8).data, offset)
        return values

    def _index(self, record: bytes) -> None:
        _, num_tokens, prompt_tokens, is_held_out = _HEADER.unpack_from(record)
        tokens = np.frombuffer(record, "<i4", num_tokens, _HEADER.size).copy()
        text = Text(tokens, prompt_tokens, is_held_out, self.size_bytes + _HEADER.size + tokens.nbytes)
        (self.held_out if is_held_out else self.training).append(text)
        self.size_bytes += len(record)
        self.num_tokens += num_tokens
