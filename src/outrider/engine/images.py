"""The images of a prompt, as the engine sees them: runs of rows that bring their own embeddings."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk, Floats


class Embeddings(Protocol):
    """An image's embeddings. They are made in turns, between which the engine serves other requests."""

    @property
    def rows(self) -> Floats | None:
        """A row for each of the image's tokens, if they are ready. They stay so until another image is encoded."""
        ...

    def encode(self) -> None:
        """Does the next turn's work. It drops what was done for another image that is not ready."""
        ...


class PlacedImage(NamedTuple):
    """An image in a prompt."""

    runs: tuple[range, ...]  # the positions of each tile's tokens
    columns: int  # of a tile's grid of tokens
    key: int  # stands for its first token in the prefix cache. It is above every token id, and no other image has it
    embeddings: Embeddings  # are asked for only if some of its rows are not cached

    @property
    def span(self) -> range:
        return range(self.runs[0].start, self.runs[-1].stop)


@dataclass(frozen=True)
class PromptImages:
    """A prompt's images in order, and how the model takes them. The last three fields are a `Tower`'s."""

    images: tuple[PlacedImage, ...]
    has_grid_positions: bool = False
    is_bidirectional: bool = False
    filler_token: int | None = None

    def keys(self, tokens: list[int]) -> list[int]:
        """The tokens as the prefix cache knows them, so that a prefix ends where two images differ."""
        keys = tokens.copy()
        for image in self.images:
            keys[image.span.start] = image.key
        return keys

    def ahead(self, position: int) -> Iterator[PlacedImage]:
        """The images with rows from this position on."""
        return (image for image in self.images if image.span.stop > position)

    def round_down(self, start: int, num_tokens: int, *, takes_encoded: bool) -> int:
        """A chunk's size, lowered to end before the first image, or before the first that is not yet encoded."""
        stops = (image.span.start for image in self.ahead(start) if not takes_encoded or image.embeddings.rows is None)
        return min(num_tokens, max(next(stops, start + num_tokens) - start, 0))

    def round_up(self, start: int, num_tokens: int) -> int:
        """A chunk's size, raised to the end of an image whose tokens must share a step."""
        image = next(self.ahead(start + num_tokens), None) if self.is_bidirectional and num_tokens else None
        return image.span.stop - start if image and image.span.start < start + num_tokens else num_tokens

    def fill(self, chunk: Chunk) -> Chunk:
        """The chunk with what its rows need of the images, which must be encoded."""
        start, end = chunk.start, chunk.start + len(chunk.tokens)
        tokens, embeddings = list(chunk.tokens), []
        spans: list[range] = []
        for image, run, rows, first in self._overlaps(start, end):
            encoded = image.embeddings.rows
            assert encoded is not None
            embeddings.append((rows.start - start, encoded[first : first + len(rows)]))
            spans += [run] * self.is_bidirectional
            if self.filler_token is not None:
                tokens[rows.start - start : rows.stop - start] = [self.filler_token] * len(rows)
        positions = self._positions(start, end) if self.has_grid_positions else None
        return chunk._replace(tokens=tokens, embeddings=embeddings, positions=positions, bidirectional=spans)

    def _overlaps(self, start: int, end: int) -> Iterator[tuple[PlacedImage, range, range, int]]:
        """Each run with positions between these, the positions, and the first one's row in the image's embeddings."""
        for image in self.images:
            earlier_rows = 0
            for run in image.runs:
                if rows := range(max(run.start, start), min(run.stop, end)):
                    yield image, run, rows, earlier_rows + rows.start - run.start
                earlier_rows += len(run)

    def _positions(self, start: int, end: int) -> NDArray[np.int32]:
        """RoPE's time, row and column for each of these positions."""
        prompt = self._prompt_positions
        later = np.arange(max(start, len(prompt)), end, dtype=np.int32) - len(prompt) + prompt.max() + 1
        return np.concatenate([prompt[start:end], later[:, None].repeat(3, axis=1)])

    @cached_property
    def _prompt_positions(self) -> NDArray[np.int32]:
        """Up to the last image's end. An image is at one time, and the text goes on after its longer side."""
        parts, done, time = [], 0, 0
        for image in self.images:
            for run in image.runs:
                parts.append(np.arange(time, time + run.start - done)[:, None].repeat(3, axis=1))
                time += run.start - done
                parts.append(time + np.indices((1, len(run) // image.columns, image.columns)).reshape(3, -1).T)
                done, time = run.stop, int(parts[-1].max()) + 1
        return np.concatenate(parts).astype(np.int32)
