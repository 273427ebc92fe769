"""The order of one row's runs: a warm-up that finds each engine's best setting, then the engines in turns."""

import logging
from collections.abc import Callable, Mapping

from benchmarks.engines import Timer
from benchmarks.errors import BenchmarkError
from benchmarks.results import Measurement
from benchmarks.works import Work

_CLEAR_LEAD = 1.3  # single runs can differ by this much on a shared machine

log = logging.getLogger(__name__)

Speed = Callable[[str], float]  # runs with the named setting, and returns tokens per second


def measure(
    work: Work, engines: Mapping[str, Mapping[str, Timer]], repeats: int, before_run: Callable[[], None]
) -> dict[str, Measurement]:
    """`engines` has each engine's timers, by setting."""

    def speed_of(engine: str) -> Speed:
        def speed(setting: str) -> float:
            before_run()
            tokens_per_second = work.timed_tokens / engines[engine][setting](work)
            log.info("    %-24s %8.1f tokens/s", f"{engine} {setting}", tokens_per_second)
            return tokens_per_second

        return speed

    log.info("  warm-up")
    warm_ups = {engine: _warm_up(speed_of(engine), list(timers)) for engine, timers in engines.items()}
    settings = {engine: max(speeds, key=speeds.__getitem__) for engine, speeds in warm_ups.items()}
    samples: dict[str, list[float]] = {engine: [] for engine in engines}
    for turn in range(repeats):
        log.info("  turn %d of %d", turn + 1, repeats)
        for engine, setting in settings.items():
            samples[engine].append(speed_of(engine)(setting))
    return {engine: Measurement(samples[engine], settings[engine], warm_ups[engine]) for engine in engines}


def _warm_up(speed: Speed, settings: list[str]) -> dict[str, float]:
    """The best speed of each setting that works. A close race is run again, so that noise does not pick the loser."""
    best: dict[str, float] = {}
    for setting in settings:
        try:
            best[setting] = speed(setting)
        except BenchmarkError as error:
            if setting == settings[-1] and not best:
                raise
            log.warning("    Leaving out the setting '%s'. %s", setting, error)
    close = [setting for setting in best if best[setting] * _CLEAR_LEAD > max(best.values())]
    if len(close) > 1:
        for setting in close:
            best[setting] = max(best[setting], speed(setting))
    return best
