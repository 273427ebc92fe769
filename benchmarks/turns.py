"""The order of one row's runs: a warm-up that finds each engine's best setting, then the engines in turns."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from benchmarks.engines import Run, Timer
from benchmarks.errors import BenchmarkError
from benchmarks.results import Measurement
from benchmarks.works import Agent, Work

_CLEAR_LEAD = 1.3  # single runs can differ by this much on a shared machine
_WARM_UP_TURNS = 2  # of an agent's session

log = logging.getLogger(__name__)


def measure(
    work: Work,
    engines: Mapping[str, Mapping[str, Timer]],
    repeats: int,
    before_run: Callable[[], None],
    after_turn: Callable[[], None] = lambda: None,
) -> dict[str, Measurement]:
    """`engines` has each engine's timers, by setting. Samples are tokens per second, or for an agent seconds."""

    def run(engine: str, setting: str, work: Work) -> Run:
        before_run()
        done = engines[engine][setting](work)
        log.info("    %8.1f tokens/s %6.2f s  %s %s", done.tokens / done.seconds, done.seconds, engine, setting)
        return done

    def trial(engine: str, setting: str) -> float:
        done = run(engine, setting, replace(work, turns=_WARM_UP_TURNS) if isinstance(work, Agent) else work)
        return done.tokens / done.seconds

    log.info("  warm-up")
    speeds = {engine: _warm_up(engine, list(timers), trial) for engine, timers in engines.items()}
    settings = {engine: max(own, key=own.__getitem__) for engine, own in speeds.items()}
    runs: dict[str, list[Run]] = {engine: [] for engine in engines}
    for turn in range(repeats):
        log.info("  turn %d of %d", turn + 1, repeats)
        for engine, setting in settings.items():
            runs[engine].append(run(engine, setting, work))
        after_turn()
    return {
        engine: Measurement(
            [done.seconds if isinstance(work, Agent) else done.tokens / done.seconds for done in own],
            settings[engine],
            speeds[engine],
            own[-1].counts,
        )
        for engine, own in runs.items()
    }


def shortlist(timers: Mapping[str, Timer], earlier: Measurement | None) -> Mapping[str, Timer]:
    """The better half of the settings, as the same work found them at another width of the weights."""
    if earlier is None:
        return timers
    ranked = sorted(earlier.warm_up, key=earlier.warm_up.__getitem__, reverse=True)
    return {setting: timers[setting] for setting in ranked[: math.ceil(len(ranked) / 2)]}


def _warm_up(engine: str, settings: list[str], trial: Callable[[str, str], float]) -> dict[str, float]:
    """The best speed of each setting that works. A close race is run again, so that noise does not pick the loser."""
    best: dict[str, float] = {}
    for setting in settings:
        try:
            best[setting] = trial(engine, setting)
        except BenchmarkError as error:
            if setting == settings[-1] and not best:
                raise
            log.warning("    Leaving out the setting '%s'. %s", setting, error)
    leaders = sorted(best, key=best.__getitem__, reverse=True)[:2]
    if len(leaders) > 1 and best[leaders[1]] * _CLEAR_LEAD > best[leaders[0]]:
        for setting in leaders:
            best[setting] = max(best[setting], trial(engine, setting))
    return best
