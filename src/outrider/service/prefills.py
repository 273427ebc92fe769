"""Runs items through a generating model's engine, for what their prompts alone give."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from threading import Event
from typing import TypeVar

from outrider.service.generation import Generation
from outrider.service.pooled import batches, check_wanted
from outrider.service.service import Service
from outrider.text.items import Item

G = TypeVar("G", bound=Generation)

# Of a batch. Each item holds a row of logits, and may hold its hidden states.
_MOST_ITEMS, _MOST_ROWS = 32, 2048


def prefill(
    service: Service, items: list[Item], make: Callable[[Item], G], cancelled: Event | None
) -> Generator[G, None, None]:
    """Each item's generation, in order, once it has ended. The next batch waits in the engine while one runs."""
    running: deque[G] = deque()

    def finish(count: int) -> Iterator[G]:
        for _ in range(count):
            check_wanted(cancelled)
            running[0].result()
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
