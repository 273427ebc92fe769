"""What a comparison found, and its statistics."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    """One engine on one row. Every speed is in tokens per second."""

    samples: list[float]
    setting: str  # empty for an engine that has only one
    warm_up: dict[str, float]  # by setting

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Row:
    model: str
    bits: int
    work: str
    engines: dict[str, Measurement]  # ours first

    @property
    def ratio(self) -> float | None:
        """Our median over the faster peer's."""
        ours, *peers = (measurement.median for measurement in self.engines.values())
        return ours / max(peers) if peers else None


@dataclass(frozen=True)
class Comparison:
    cpu: str
    system: str
    threads: int
    kv_type: str
    repeats: int
    versions: dict[str, str]  # by engine, ours first
    rows: list[Row]
