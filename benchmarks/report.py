"""Writes a comparison as Markdown and as JSON."""

import json
from dataclasses import asdict

from benchmarks.results import Comparison, Measurement, Row


def to_markdown(comparison: Comparison) -> str:
    engines = list(comparison.versions)
    has_peers = len(engines) > 1
    header = ["model", "bits", "work", *engines] + ["ratio"] * has_peers
    table = [header, ["---"] * len(header), *(_cells(row) for row in comparison.rows)]
    caption = f"Tokens per second: the median of {comparison.repeats}, with the slowest and the fastest run."
    if has_peers:
        caption += f" The ratio is {engines[0]}'s median over the faster peer's; fa is flash attention."
    return "\n".join(
        [
            caption,
            "",
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            f"- {comparison.cpu}; {comparison.system}; threads: {comparison.threads}; KV: {comparison.kv_type}",
            *(f"- {engine}: {version}" for engine, version in comparison.versions.items()),
        ]
    )


def to_json(comparison: Comparison) -> str:
    record = asdict(comparison)
    for row, entry in zip(comparison.rows, record["rows"], strict=True):
        entry["ratio"] = row.ratio
        for engine, measurement in row.engines.items():
            entry["engines"][engine]["median"] = measurement.median
    return json.dumps(record, indent=2) + "\n"


def _cells(row: Row) -> list[str]:
    ratio = [] if row.ratio is None else [f"{row.ratio:.2f}x"]
    return [row.model, str(row.bits), row.work, *map(_speed, row.engines.values()), *ratio]


def _speed(measurement: Measurement) -> str:
    digits = 0 if measurement.median >= 100 else 1
    spread = f"{min(measurement.samples):.{digits}f}-{max(measurement.samples):.{digits}f}"
    setting = f", {measurement.setting}" if measurement.setting else ""
    return f"{measurement.median:.{digits}f} ({spread}{setting})"
