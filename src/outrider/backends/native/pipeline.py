"""Runs the jobs of a start on a few threads. Reading, packing and hashing all release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

MOST_WORKERS = 4  # they outrun a disk, and each holds a slab of weights


def run_in_order(jobs: Iterable[Callable[[], T]], workers: int) -> Generator[T, None, None]:
    """The jobs' results. Few jobs run ahead of the reader, and none once the generator is closed.

    A ThreadPoolExecutor would refuse all work in a program whose main thread has ended.
    """
    waiting: SimpleQueue[tuple[Callable[[], T], Future[T]] | None] = SimpleQueue()
    outcomes: deque[Future[T]] = deque()

    def work() -> None:
        for job, outcome in iter(waiting.get, None):
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)
            del outcome  # an error's traceback has this frame, and would tie the job's memory into a cycle

    threads = [Thread(target=work, name="outrider-load", daemon=True) for _ in range(workers)]
    try:
        for thread in threads:
            thread.start()
        for job in jobs:
            outcomes.append(Future())
            waiting.put((job, outcomes[-1]))
            if len(outcomes) > 2 * workers:
                yield outcomes.popleft().result()
        while outcomes:
            yield outcomes.popleft().result()
    finally:
        for _ in threads:
            waiting.put(None)
        for thread in filter(Thread.is_alive, threads):
            thread.join()
