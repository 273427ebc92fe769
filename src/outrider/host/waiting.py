"""Waits that Ctrl-C ends. On Windows, a thread that waits for a lock sees no signal, so it has to wake and look."""

import contextlib
import sys
from collections.abc import Callable
from concurrent import futures
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import TypeVar

T = TypeVar("T")

_WAKE_SECONDS = 0.1 if sys.platform == "win32" else None


def wait_until_set(event: Event) -> None:
    while not event.wait(_WAKE_SECONDS):
        pass


def wait_for_item(queue: SimpleQueue[T]) -> T:
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=_WAKE_SECONDS)


def wait_for_result(future: futures.Future[T]) -> T:
    while _WAKE_SECONDS and not future.done():
        futures.wait([future], _WAKE_SECONDS)
    try:
        return future.result()
    finally:
        del future  # its error's traceback has this frame, and would tie the job's memory into a cycle


def call_interruptibly(call: Callable[[], T]) -> T:
    """For a call that may wait long on a socket, and does no harm if it goes on after Ctrl-C."""
    if not _WAKE_SECONDS:
        return call()
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, name="outrider-call", daemon=True).start()
    return wait_for_result(outcome)
