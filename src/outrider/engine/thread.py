"""Runs an engine on a thread of its own, so that requests from any thread share its steps."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from outrider.engine.engine import Engine
from outrider.engine.request import Request
from outrider.engine.turns import Turn
from outrider.errors import OutriderError
from outrider.host import wait_for_result

T = TypeVar("T")
CLOSED = "This LLM has been closed."


def check_not_forked(process: int) -> None:
    if os.getpid() != process:
        raise OutriderError("An LLM does not survive a fork. Create it in the process that uses it.")


class EngineThread:
    """The thread that owns an engine, and the way to reach it from others.

    It sleeps while there is no work. `halt` must make a step in progress end at once.
    """

    def __init__(self, engine: Engine, halt: Callable[[], None]) -> None:
        self.engine: Engine | None = engine  # None once closed, which frees its memory
        self.turn, self._halt = Turn(), halt
        self._process = os.getpid()
        self._inbox: SimpleQueue[Callable[[Engine], None] | None] = SimpleQueue()  # None is the last
        self._lock = threading.RLock()  # the garbage collector may call `close` from within `submit`
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="outrider-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """Adds requests. They reach the scheduler together, in order, as one caller's."""

        def add(engine: Engine) -> None:
            caller = object()
            for request in requests:
                try:
                    engine.add(request, caller)
                except Exception as error:
                    request.listener.fail(error)

        self._post(add)

    def call(self, function: Callable[[Engine], T]) -> T:
        """Runs a function between two steps, and waits for its result."""
        outcome: Future[T] = Future()

        def run(engine: Engine) -> None:
            try:
                outcome.set_result(function(engine))
            except Exception as error:
                outcome.set_exception(error.with_traceback(None))

        self._post(run)
        return wait_for_result(outcome)

    def close(self) -> None:
        """Fails every request that has not ended."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_closed = True
            self._inbox.put(None)
            halt, self._halt = self._halt, lambda: None
        halt()
        self.turn.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, job: Callable[[Engine], None]) -> None:
        check_not_forked(self._process)
        if threading.current_thread() is self._thread:
            raise OutriderError("A proposer cannot call the LLM that it drafts for, as each would wait for the other.")
        with self._lock:
            if self._is_closed:
                raise OutriderError(CLOSED)
            self._inbox.put(job)

    def _serve(self) -> None:
        engine = self.engine
        assert engine
        is_idle = True  # until its first job, it leaves the engine alone
        while self._receive(engine, is_idle):
            try:
                self.turn.take()
                engine.step()
            except BaseException as error:  # the callers get it; the state of those that ran cannot be trusted
                # No local may keep the error: its traceback would tie the engine's memory into a cycle.
                engine.fail_all(self._explain(error), waiting_too=False)
            is_idle = engine.is_idle
        self.turn.leave()
        engine.fail_all(OutriderError(CLOSED), waiting_too=True)
        engine.speculator.close()
        if engine.cache:
            engine.cache.close()
        self.engine = None

    def _explain(self, error: BaseException) -> Exception:
        if self._is_closed:
            return OutriderError(CLOSED)
        return error if isinstance(error, Exception) else RuntimeError(f"A step raised {error!r}.")

    def _receive(self, engine: Engine, is_idle: bool) -> bool:
        """Runs the jobs that have come, and waits for one if the engine is idle. False once it is closed."""
        while is_idle or not self._inbox.empty():
            if is_idle:
                self.turn.leave()
            job = self._inbox.get()
            if job is None:
                return False
            job(engine)
            is_idle = engine.is_idle
        return True
