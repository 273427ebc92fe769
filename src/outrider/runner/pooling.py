"""Runs a pooling model over whole items."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Encoder, Floats
from outrider.models.pooling import HEAD, ROWS, PoolingCircuit


class PoolingRunner:
    """A loaded pooling model. Only one thread may use it at a time."""

    def __init__(self, circuit: PoolingCircuit, encoder: Encoder) -> None:
        self._circuit, self._encoder = circuit, encoder

    def step(
        self,
        items: Sequence[tuple[NDArray[np.int32], int | None, int]],
        between_layers: Callable[[], None] | None = None,
    ) -> Floats:
        """A result for each item, not yet normalised. They are packed end to end, with no padding.

        An item is its tokens, how many of them have type 0 (None is all), and how many pooling leaves out.
        """
        lengths = [len(tokens) for tokens, _, _ in items]
        starts = np.cumsum([0, *lengths[:-1]])
        positions = (np.arange(sum(lengths)) - starts.repeat(lengths))[:, None]
        first_segments = np.repeat([first or len(tokens) for tokens, first, _ in items], lengths)[:, None]
        given = {"position": positions.astype(np.float32), "segment": (positions >= first_segments).astype(np.float32)}
        token_ids = np.concatenate([tokens for tokens, _, _ in items]).tolist()
        if between_layers:
            rows = _finish(self._encoder.run_in_turns(ROWS, lengths, given, token_ids), between_layers)
        else:
            rows = self._encoder.run(ROWS, lengths, given, token_ids)
        modes = self._circuit.recipe.pooling
        results = np.stack(
            [
                pool(modes, rows[start + unpooled : start + len(tokens)], unpooled)
                for start, (tokens, _, unpooled) in zip(starts.tolist(), items, strict=True)
            ]
        )
        if HEAD in self._circuit.graphs:
            return self._encoder.run(HEAD, [1] * len(items), {"pooled": results}).copy()
        return results


def _finish(layers: Generator[None, None, Floats], between: Callable[[], None]) -> Floats:
    while True:
        try:
            next(layers)
        except StopIteration as end:
            return cast(Floats, end.value)
        between()


def pool(modes: Sequence[str], rows: Floats, first_position: int) -> Floats:
    """An item's rows as one, with the result of each mode side by side."""
    return np.concatenate([_pool(mode, rows, first_position) for mode in modes], dtype=np.float32)


def _pool(mode: str, rows: Floats, first_position: int) -> Any:
    """NumPy adds whole rows one after another, so a sum has the same bits on every machine."""
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.max(0)
        case "weightedmean":
            weights = 1.0 + first_position + np.arange(len(rows))
            return (rows * weights[:, None]).sum(0) / weights.sum()
    return rows.sum(0, np.float64) / (len(rows) if mode == "mean" else np.sqrt(len(rows)))
