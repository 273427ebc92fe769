"""A loaded encoder, which embeds or reranks for any thread."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Self

from outrider.backends import Floats
from outrider.checkpoints import Checkpoint
from outrider.engine.thread import CLOSED, check_not_forked
from outrider.engine.turns import Turn
from outrider.errors import OutriderError
from outrider.host import wait_for_result
from outrider.loading import Progress
from outrider.loading.pooling import load_pooling
from outrider.options import EngineOptions
from outrider.runner.pooling import PoolingRunner
from outrider.service.embedder import Embedder
from outrider.service.pooled import batches, check_wanted
from outrider.sizes import format_size
from outrider.text.items import Item

_STEPS_IN_FLIGHT = 2  # of one request, so that its next is ready when one ends


class PoolingService(Embedder):
    """Steps run on a thread of its own in order of arrival, so a short request waits for few of a long one's."""

    max_seqs = 1  # the requests in one step

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> None:
        loaded = load_pooling(checkpoint, options, progress)
        circuit, self.plan = loaded.plan.circuit, loaded.plan
        sizes = {"vocab_size": circuit.vocab_size, "max_context": self.plan.max_context, "width": circuit.width}
        super().__init__(checkpoint.name, circuit.recipe, loaded.tokenizer, **sizes)
        self.isa, self.threads = loaded.backend.arithmetic, loaded.backend.threads
        self._runner: PoolingRunner | None = loaded.runner  # None once closed, which frees its memory
        self._halt, self._thread = loaded.backend.halt, ThreadPoolExecutor(1, "outrider-pooling")
        self.turn, self._process = Turn(), os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails what still runs."""
        self._runner = None
        if os.getpid() == self._process:
            self._halt()
            self.turn.close()
            self._thread.shutdown()

    @property
    def summary(self) -> str:
        """The start-up line."""
        work = f"embeds in {self.width:,} dimensions" if self.task == "embed" else "reranks"
        return (
            f"{self.name}: {self.plan.circuit.family}, {work}, {self.plan.layout.weights_format} weights, "
            f"context {self.max_context:,}, {self.threads} thread{'s' * (self.threads > 1)} ({self.isa}), "
            f"up to {format_size(self.plan.total_bytes)}"
        )

    def _results(self, items: list[Item], cancelled: Event | None) -> Iterator[Floats]:
        check_not_forked(self._process)
        steps: deque[Future[Floats]] = deque()
        try:
            for batch in batches(items, self.plan.step_rows):
                check_wanted(cancelled)
                steps.append(self._thread.submit(self._step, batch))
                if len(steps) == _STEPS_IN_FLIGHT:
                    yield wait_for_result(steps.popleft())
            while steps:
                yield wait_for_result(steps.popleft())
        except RuntimeError:  # of a halted device, or of a thread that has shut down
            if self._runner is None:
                raise OutriderError(CLOSED) from None
            raise
        finally:
            for step in steps:
                step.cancel()

    def _step(self, items: Sequence[Item]) -> Floats:
        if (runner := self._runner) is None:
            raise OutriderError(CLOSED)
        self.turn.take()
        try:
            between_layers = self.turn.take if self.turn.turns else None  # or a chat would stall for a whole step
            return runner.step([(item.tokens, item.first_segment, item.unpooled) for item in items], between_layers)
        finally:
            self.turn.leave()
