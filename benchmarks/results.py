"""What a comparison found, its statistics, and its JSON file."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from benchmarks.errors import BenchmarkError


@dataclass(frozen=True)
class Measurement:
    """One engine on one row."""

    samples: list[float]  # tokens per second, but seconds for `agent` and bytes for `memory`
    setting: str = ""  # empty for an engine that has only one
    warm_up: dict[str, float] = field(default_factory=dict)  # tokens per second, by setting
    counts: dict[str, int] = field(default_factory=dict)  # of tokens in the last run, as the engine reported them

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Row:
    model: str
    bits: int
    work: str
    measured: dict[str, Measurement]  # by engine, ours first; for `context`, ours by length, the shorter first
    bandwidths: list[float] = field(default_factory=list)  # of a plain read after each turn, in bytes per second
    step_bytes: int = 0  # what our decode step reads; for `context`, how much more the longer one reads

    @property
    def ratio(self) -> float | None:
        """How many times faster we are than the fastest peer, by the medians."""
        ours, *peers = (measurement.median for measurement in self.measured.values())
        if not peers:
            return None
        return min(peers) / ours if self.work == "agent" else ours / max(peers)


@dataclass(frozen=True)
class Comparison:
    cpu: str
    system: str
    kernels: str  # our kernel set
    threads: int
    kv_type: str
    versions: dict[str, str]  # by engine, ours first
    rows: list[Row]

    def write(self, file: Path) -> None:
        """The file is never half written."""
        partial = file.with_name(f"{file.name}.partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(file)

    @classmethod
    def read(cls, file: Path) -> "Comparison":
        try:
            record = json.loads(file.read_text())
            rows = [
                Row(**row | {"measured": {name: Measurement(**each) for name, each in row["measured"].items()}})
                for row in record["rows"]
            ]
            return cls(**record | {"rows": rows})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BenchmarkError(f"{file} is not from `python -m benchmarks.compare --json`.") from None


def merge(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """One for each kernel set. A later row replaces an earlier one of the same model, bits and work."""
    merged: dict[str, Comparison] = {}
    for later in comparisons:
        earlier = merged.get(later.kernels, later)
        for name in ("cpu", "threads", "kv_type"):
            if (first := getattr(earlier, name)) != (second := getattr(later, name)):
                raise BenchmarkError(f"Runs that differ in {name} cannot share a table: {first} and {second}.")
        rows = {(row.model, row.bits, row.work): row for row in [*earlier.rows, *later.rows]}
        versions = dict(earlier.versions)
        for engine, version in later.versions.items():
            if version not in versions.setdefault(engine, version):
                versions[engine] += f"; {version}"
        merged[later.kernels] = replace(later, versions=versions, rows=list(rows.values()))
    return list(merged.values())
