"""Runs steps of one model over its own pools."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from outrider import host
from outrider.backends import Backend, Chunk, Floats, StateMemory
from outrider.checkpoints import TensorStore
from outrider.runner.plan import RunnerPlan


class Runner:
    """It keeps no books: its caller says which slot and blocks each chunk has."""

    def __init__(
        self, backend: Backend, plan: RunnerPlan, store: TensorStore, on_loaded: Callable[[int], None]
    ) -> None:
        self.plan, self.arithmetic = plan, backend.arithmetic
        self.pools: dict[str, NDArray[np.uint8]] = {}  # by name: [blocks or slots, bytes]
        kept: dict[str, NDArray[np.uint8]] = {}
        logs: dict[str, NDArray[np.uint8]] = {}
        for pool in plan.state.items:
            # Hidden states pass through the host.
            reserve = host.reserve if pool.name == "verify_hidden" else backend.reserve
            memory = self.pools[pool.name] = reserve(pool.bytes).reshape(pool.count, pool.entry_bytes)
            for state, part in pool.parts.items():
                (logs if pool.name == "verify" else kept)[state] = memory[:, part.start : part.stop]
        self.state = StateMemory(kept, logs)
        self.model = backend.load(plan.layout, store, self.state, on_loaded)
        self.executables = self.model.executables

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """The hidden states of the chunks' rows, good until the next call."""
        return self.executables["forward"].run(chunks)

    def logits(self, hidden: Floats, rows: Sequence[int]) -> Iterator[Floats]:
        """The logits of these rows of `hidden`. Each is good until the next is asked for."""
        executable = self.executables["logits"]
        for first in range(0, len(rows), executable.max_rows):
            yield from executable.run(hidden=hidden.take(rows[first : first + executable.max_rows], axis=0))

    def draft_logits(self, hidden: Floats) -> Floats:
        """The scores of the MTP head's vocabulary, good until the next call."""
        return self.executables.get("draft_logits", self.executables["logits"]).run(hidden=hidden)

    def take_kernel_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call. The first call starts the clock."""
        totals: Counter[str] = Counter()
        for executable in self.executables.values():
            totals.update(executable.take_seconds())
        return dict(totals)
