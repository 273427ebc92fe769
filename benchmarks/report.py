"""Turns the JSON files of `benchmarks.compare` into Markdown tables, and a chart."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.results import Comparison, Measurement, Row, merge

_SPEEDS = ("prefill", "decode", "long", "batch", "busy", "edit", "agent")
_KERNEL_NAMES = {
    "avx512": "AVX-512 VNNI",
    "avx512bw": "AVX-512 without VNNI",
    "avxvnni": "AVX-VNNI",
    "avx2": "AVX2",
    "i8mm": "NEON with i8mm",
    "neon": "NEON",
}

Table = list[list[str]]  # the header, then the rows


def to_markdown(comparison: Comparison) -> str:
    counts = {len(each.samples) for row in _rows(comparison, *_SPEEDS) for each in row.measured.values()}
    repeats = " or ".join(map(str, sorted(counts)))
    sections = [
        (
            f"Tokens per second, or an agent's seconds: the median of {repeats}, with the range. "
            "The ratio is to the fastest peer.",
            _speeds(comparison),
        ),
        ("What our decode reads, against a plain read of memory by as many threads:", _bandwidths(comparison)),
        ("Our decode step, by tokens of context, in milliseconds:", _contexts(comparison)),
        ("Peak resident memory, in MiB:", _peaks(comparison)),
        ("The settings that won the warm-ups (fa is flash attention), and the tokens of a run:", _settings(comparison)),
    ]
    setup = [f"{comparison.cpu}; {comparison.system}; threads: {comparison.threads}; KV: {comparison.kv_type}"]
    setup += [f"{engine}: {version}" for engine, version in comparison.versions.items()]
    parts = [f"### {_title(comparison)}", "\n".join(f"- {line}" for line in setup)]
    for caption, (header, *rows) in sections:
        if rows:
            lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
            parts += [caption, "\n".join(lines)]
    return "\n\n".join(parts)


def _title(comparison: Comparison) -> str:
    return _KERNEL_NAMES.get(comparison.kernels, comparison.kernels)


def _rows(comparison: Comparison, *works: str) -> list[Row]:
    rows = [row for row in comparison.rows if row.work in works]
    return sorted(rows, key=lambda row: (row.model, works.index(row.work), -row.bits))


def _speeds(comparison: Comparison) -> Table:
    table = [["model", "work", "bits", *comparison.versions, "ratio"]]
    for row in _rows(comparison, *_SPEEDS):
        unit = " s" if row.work == "agent" else ""
        cells = [
            _spread(row.measured[name].samples, unit) if name in row.measured else "" for name in comparison.versions
        ]
        table.append([row.model, row.work, str(row.bits), *cells, f"{row.ratio:.2f}x" if row.ratio else ""])
    return table


def _bandwidths(comparison: Comparison) -> Table:
    table = [["model", "work", "bits", "MB a step", "our GB/s", "plain GB/s", "share"]]
    for row in _rows(comparison, "decode", "long"):
        ours = row.step_bytes * next(iter(row.measured.values())).median
        cells = [f"{row.step_bytes / 1e6:.0f}", f"{ours / 1e9:.1f}", _spread([each / 1e9 for each in row.bandwidths])]
        table.append([row.model, row.work, str(row.bits), *cells, f"{ours / statistics.median(row.bandwidths):.0%}"])
    return table


def _contexts(comparison: Comparison) -> Table:
    rows = _rows(comparison, "context")
    table = [["model", "bits", *(rows[0].measured if rows else ()), "added", "reading the added KV", "ratio"]]
    for row in rows:
        short, long = ([1000 / speed for speed in each.samples] for each in row.measured.values())
        added = statistics.median(long) - statistics.median(short)
        reading = 1000 * row.step_bytes / statistics.median(row.bandwidths)
        cells = [_spread(short), _spread(long), f"{added:.1f}", f"{reading:.1f}", f"{added / reading:.2f}x"]
        table.append([row.model, str(row.bits), *cells])
    return table


def _peaks(comparison: Comparison) -> Table:
    table = [["model", "bits", *comparison.versions, "over the smallest peer"]]
    for row in _rows(comparison, "memory"):
        peaks = {name: each.median / 2**20 for name, each in row.measured.items()}
        ours, *peers = peaks.values()
        cells = [f"{peaks[name]:.0f}" if name in peaks else "" for name in comparison.versions]
        table.append([row.model, str(row.bits), *cells, f"{ours - min(peers):+.0f}" if peers else ""])
    return table


def _settings(comparison: Comparison) -> Table:
    table = [["model", "work", "bits", *comparison.versions]]
    for row in _rows(comparison, *_SPEEDS):
        cells = [_setting(row.measured[name]) if name in row.measured else "" for name in comparison.versions]
        if any(cells):
            table.append([row.model, row.work, str(row.bits), *cells])
    return table


def _setting(measurement: Measurement) -> str:
    counts = ", ".join(f"{count} {what}" for what, count in measurement.counts.items())
    return "; ".join(filter(None, [measurement.setting, counts]))


def _spread(samples: Sequence[float], unit: str = "") -> str:
    digits = 0 if statistics.median(samples) >= 100 else 1
    median, least, most = (f"{pick(samples):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median}{unit} ({least}-{most})"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help="a later row replaces an earlier one")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the ratios; needs matplotlib")
    arguments = parser.parse_args(argv)
    try:
        comparisons = merge(map(Comparison.read, arguments.files))
        print("\n\n".join(map(to_markdown, comparisons)))
        if arguments.plot:
            from benchmarks import chart

            chart.draw({_title(each): _rows(each, *_SPEEDS) for each in comparisons}, arguments.plot)
    except (BenchmarkError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
