"""Measures one row of a comparison."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property

from benchmarks import commands, machine, turns
from benchmarks.engines import Engine, Timer
from benchmarks.engines.ours import Outrider
from benchmarks.results import Measurement, Row
from benchmarks.works import AGENT, BATCH, BUSY, CONTEXTS, DECODE, EDIT, LONG, MEMORY, PREFILL, Work
from outrider.cli.bench_bandwidth import Bandwidth

_TIMED: dict[str, Work] = {work.name: work for work in (PREFILL, DECODE, LONG, BATCH, BUSY, EDIT, AGENT)}
_ONLY_ON = {"edit": "s360", "agent": "hybrid", "context": "hybrid"}
WORK_NAMES = (*_TIMED, MEMORY.name, "context")

log = logging.getLogger(__name__)


def choose(models: Sequence[str], widths: Sequence[int], works: Sequence[str]) -> list[tuple[str, int, str]]:
    """The rows' models, bits and works. The width of the weights has no bearing on `context`, so it runs once."""
    return [
        (model, bits, work)
        for work in works
        for model in models
        for bits in (widths[:1] if work == "context" else widths)
        if _ONLY_ON.get(work, model) == model
    ]


class Bench:
    def __init__(self, ours: Outrider, peers: Sequence[Engine], threads: int, repeats: int) -> None:
        self.engines: list[Engine] = [ours, *peers]
        self._ours, self._threads, self._repeats = ours, threads, repeats
        self._earlier: dict[tuple[str, str], dict[str, Measurement]] = {}  # the first width's, by model and work

    def measure(self, model: str, bits: int, work: str) -> Row:
        if work == MEMORY.name:
            return Row(model, bits, work, {engine.name: _peak(engine, model, bits) for engine in self.engines})
        with ExitStack() as stack:
            if work == "context":
                return self._context(model, bits, stack)
            return self._timed(model, bits, _TIMED[work], stack)

    def _timed(self, model: str, bits: int, work: Work, stack: ExitStack) -> Row:
        earlier = self._earlier.get((model, work.name), {})
        timers = {
            engine.name: turns.shortlist(own, earlier.get(engine.name))
            for engine in self.engines
            if (own := engine.timers(model, bits, work, stack))
        }
        if work is BUSY:
            stack.enter_context(machine.busy_core())
        if work in (DECODE, LONG):
            row = self._beside_reads(model, bits, work, timers, self._ours.step_bytes(model, bits, work))
        else:
            row = Row(model, bits, work.name, turns.measure(work, timers, self._repeats, machine.wait_until_idle))
        self._earlier.setdefault((model, work.name), row.measured)
        return row

    def _context(self, model: str, bits: int, stack: ExitStack) -> Row:
        short, long = CONTEXTS
        [timer] = self._ours.timers(model, bits, long, stack).values()
        timers = {f"{work.prompt_tokens:,}": {"": lambda _, work=work: timer(work)} for work in CONTEXTS}
        added_bytes = self._ours.step_bytes(model, bits, long) - self._ours.step_bytes(model, bits, short)
        return self._beside_reads(model, bits, long, timers, added_bytes)

    def _beside_reads(
        self, model: str, bits: int, work: Work, timers: Mapping[str, Mapping[str, Timer]], step_bytes: int
    ) -> Row:
        """The bandwidth drifts as the speeds do, so it takes its turn with the engines."""
        bandwidths: list[float] = []

        def read_memory() -> None:
            machine.wait_until_idle()
            bandwidths.append(self._bandwidth.measure())
            log.info("    %8.1f GB/s of a plain read", bandwidths[-1] / 1e9)

        measured = turns.measure(work, timers, self._repeats, machine.wait_until_idle, read_memory)
        return Row(model, bits, work.name, measured, bandwidths, step_bytes)

    @cached_property
    def _bandwidth(self) -> Bandwidth:
        return Bandwidth(self._threads)


def _peak(engine: Engine, model: str, bits: int) -> Measurement:
    """It is repeatable, so this is one run."""
    peak_bytes = commands.peak_resident_bytes(engine.command(model, bits))
    log.info("    %8.0f MiB  %s", peak_bytes / 2**20, engine.name)
    return Measurement([peak_bytes])
