"""Runs items through a generating model's engine, for what their prompts alone give."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from threading import Event

import numpy as np

from outrider.engine import HiddenRows, Outputs
from outrider.sampling import SamplingParams
from outrider.service.generation import Generation
from outrider.service.pooled import batches, check_wanted
from outrider.service.service import Service
from outrider.text.items import Item

# Of a batch. Each item holds a row of logits, and may hold its hidden states.
_MOST_ITEMS, _MOST_ROWS = 32, 2048
_POLL_SECONDS = 0.2


class Prefill(Generation):
    """An item's pass. It gives the last row's logits, and keeps the hidden states from position `first` on."""

    def __init__(self, item: Item, first: int, width: int, *, uses_cache: bool) -> None:
        outputs = Outputs(logit_rows=1, hidden=first < len(item.tokens), uses_cache=uses_cache)
        super().__init__(item.tokens.tolist(), SamplingParams(seed=0), outputs)
        self.first, self.rows = first, np.empty((len(item.tokens) - first, width), np.float32)

    def add_hidden(self, rows: HiddenRows) -> None:
        kept = rows.hidden[max(self.first - rows.start, 0) :]
        self.rows[max(rows.start - self.first, 0) :][: len(kept)] = kept

    def wait(self, cancelled: Event | None) -> None:
        """A long text takes minutes, so it does not wait for the end to see that it is not wanted."""
        check_wanted(cancelled)
        while not self._ended.wait(_POLL_SECONDS):
            check_wanted(cancelled)
        self.result()


def prefill(
    service: Service, items: list[Item], make: Callable[[Item], Prefill], cancelled: Event | None
) -> Generator[Prefill, None, None]:
    """Each item's pass, in order, once it has ended. The next batch waits in the engine while one runs."""
    running: deque[Prefill] = deque()

    def finish(count: int) -> Iterator[Prefill]:
        for _ in range(count):
            running[0].wait(cancelled)
            yield running.popleft()

    try:
        for batch in batches(items, _MOST_ROWS, _MOST_ITEMS):
            earlier, generations = len(running), [make(item) for item in batch]
            running += generations
            service.start(generations)
            yield from finish(earlier)
        yield from finish(len(running))
    finally:
        for generation in running:
            generation.cancel()
