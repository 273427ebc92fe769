"""Loads and unloads a server's models on threads of its own, so that other requests go on."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fastapi import HTTPException

from outrider import host
from outrider.engine.turns import Turns
from outrider.errors import OutriderError
from outrider.loading import Progress
from outrider.loading.progress import Update
from outrider.server.catalog import Entry
from outrider.server.client import EngineClient, UnavailableError
from outrider.server.failures import Failure
from outrider.server.pooling_worker import open_worker

_MOST_THREADS = 32  # no unload should wait for a load
_log = logging.getLogger(__name__)


class _Abandoned(BaseException):
    """Ends a load as an interrupt would, so that what it has packed is kept for the next."""


class Loader(Progress):
    """The loaded models' engines. It is also their loads' `Progress`, which is where a load can be stopped."""

    def __init__(self, threads: int | None) -> None:
        """`threads` is each model's. Models take turns, unless there are cores for several."""
        super().__init__(is_shown=False)
        self.clients: dict[Entry, EngineClient] = {}
        self._turns = Turns(max(1, host.usable_cores() // threads) if threads else 1)
        self._threads, self._closed = ThreadPoolExecutor(_MOST_THREADS, "outrider-loader"), threading.Event()
        host.use_one_heap()
        _free_memory()
        gc.freeze()  # or each unload's collection would stop every thread to go through all that was imported

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    @contextmanager
    def bar(self, label: str, *, in_bytes: bool = False) -> Iterator[Update]:
        def update(done: int, total: int) -> None:
            if self.is_closed:
                raise _Abandoned

        yield update

    async def load(self, entry: Entry) -> str | None:
        """Adds its client, or gives the reason why not."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._load, entry)
        except RuntimeError:  # the threads have shut down
            return "The server is shutting down."

    async def unload(self, entry: Entry, reason: str) -> None:
        """When it returns, the model's prefix cache is on disk, and its memory is free."""
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, self._unload, entry, reason)
        except RuntimeError:
            if not self.is_closed:  # else the threads have shut down, and `close` unloads it
                raise

    def close(self) -> None:
        """Stops the loads, and closes every engine. It blocks."""
        self._closed.set()
        self._threads.shutdown()
        for client in list(self.clients.values()):
            client.close()
        gc.unfreeze()

    def _load(self, entry: Entry) -> str | None:
        began = time.perf_counter()
        try:
            service = entry.load(self)
            service.turn.turns = self._turns
            self.clients[entry] = open_worker(service)
        except _Abandoned:
            return "The server is shutting down."
        except BaseException as error:  # a Rust library's panic too, or the model would keep its room for ever
            fault = report_failure(entry, error)  # only words are kept, as a traceback holds what was loaded
        else:
            _log.info("Loaded in %.1f s: %s", time.perf_counter() - began, service.summary)
            return None
        _free_memory()
        return fault

    def _unload(self, entry: Entry, reason: str) -> None:
        self.clients.pop(entry).close()
        _free_memory()
        _log.info("Unloaded %s, %s.", entry.name, reason)


def report_failure(entry: Entry, error: BaseException, level: int = logging.WARNING) -> str:
    """Logs why a model cannot be loaded, and gives the same words for its requests."""
    if isinstance(error, MemoryError):
        cause = "The machine ran out of memory. Lower --memory, so that fewer models stay loaded."
    else:
        cause = str(error) if isinstance(error, OutriderError | OSError) else Failure.of(error).message
    message = f"{entry.name} cannot be loaded. {cause}"
    _log.log(level, "%s", message)
    return message


def load_error(message: str, *, is_closed: bool) -> Exception:
    return UnavailableError("The server is shutting down.") if is_closed else HTTPException(500, message)


def _free_memory() -> None:
    gc.collect()
    host.return_freed_memory()
