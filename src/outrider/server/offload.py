"""Keeps the work on a big reply off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_MOST_INLINE_ENTRIES = 2000  # a few milliseconds


class Offload:
    """Runs big jobs on two threads, as the loop waits for each thread's turn at the GIL. Small jobs wait for none."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "outrider-replies")

    async def run(self, work: Callable[[], T], num_entries: int) -> T:
        """`num_entries` counts the tokens that the work handles, and their top logprobs."""
        if num_entries <= _MOST_INLINE_ENTRIES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
