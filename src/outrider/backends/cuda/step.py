"""A step's rows, chunks and block tables, at fixed addresses on the device. A graph reads them as it runs."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk
from outrider.backends.cuda import transfer
from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.driver import Driver
from outrider.backends.cuda.operands import Step

_COUNTS, _CHUNK_FIELDS, _IMAGE_ROW_FIELDS = 8, 8, 5  # in int32


class Bucket(NamedTuple):
    """The most rows and chunks that one graph takes. Its grids are sized for them, and the spare blocks do nothing."""

    rows: int
    chunks: int

    @classmethod
    def holding(cls, rows: int, chunks: int, max_rows: int) -> "Bucket":
        return cls(min(_power_of_two(rows), max_rows), _power_of_two(chunks))


class StepTables:
    """One bucket's view of the int32 in `memory`. All buckets may share that, as a step writes it anew."""

    def __init__(self, memory: DeviceArray, bucket: Bucket) -> None:
        self._memory, self._starts = memory, _starts(bucket)

    @property
    def operand(self) -> Step:
        return Step(*(self._memory.address + 4 * start for start in self._starts))

    @staticmethod
    def size_bytes(bucket: Bucket, blocks: int) -> int:
        """`blocks` counts the entries of all the chunks' block tables."""
        return 4 * (_starts(bucket)[-1] + blocks)

    def write(self, driver: Driver, chunks: Sequence[Chunk], rows: int) -> None:
        """In one copy. A graph that needs no chunks takes only `rows`."""
        _, fields_at, tokens_at, positions_at, owners_at, images_at, blocks_at = self._starts
        tables, row = [rows, len(chunks)] + [0] * (blocks_at - 2), 0  # a list, as NumPy is slow for so few
        for index, chunk in enumerate(chunks):
            tokens, start, slot, blocks, committed, commit_to = chunk[:6]
            count, at, block = len(tokens), fields_at + index * _CHUNK_FIELDS, len(tables) - blocks_at
            tables[at : at + _CHUNK_FIELDS] = row, count, start, slot, committed, commit_to, block, len(blocks)
            tables[tokens_at + row : tokens_at + row + count] = tokens
            tables[positions_at + row : positions_at + row + count] = range(start, start + count)
            tables[owners_at + row : owners_at + row + count] = [index] * count
            if chunk.embeddings or chunk.bidirectional or chunk.positions is not None:
                at = images_at + row * _IMAGE_ROW_FIELDS
                tables[at : at + count * _IMAGE_ROW_FIELDS] = _image_rows(chunk).ravel().tolist()
            tables.extend(blocks)
            row += count
        transfer.fill_start(driver, np.array(tables, np.int32), self._memory)


def row_numbers(numbers: Sequence[int]) -> list[Chunk]:
    """A step with no state, whose tokens are the numbers of rows."""
    return [Chunk(numbers, 0, 0, (), 0, 0)]


def _image_rows(chunk: Chunk) -> NDArray[np.int32]:
    """As `ImageRow` in kernels/common.cuh."""
    out = np.zeros((len(chunk.tokens), _IMAGE_ROW_FIELDS), np.int32)
    if chunk.positions is not None:
        out[:, :3] = chunk.positions - (chunk.start + np.arange(len(out)))[:, None]
    if chunk.bidirectional:
        out[:, 3] = chunk.key_ends() - (chunk.start + 1 + np.arange(len(out)))
    for first, embeddings in chunk.embeddings:
        out[first : first + len(embeddings), 4] = 1
    return out


@cache
def _starts(bucket: Bucket) -> list[int]:
    per_row = (fields * bucket.rows for fields in (1, 1, 1, _IMAGE_ROW_FIELDS))
    return list(accumulate((0, _COUNTS, _CHUNK_FIELDS * bucket.chunks, *per_row)))


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
