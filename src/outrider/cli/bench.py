"""`outrider bench`."""

import dataclasses
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from outrider.checks import refuse
from outrider.cli import output
from outrider.cli.bench_bandwidth import Bandwidth
from outrider.cli.bench_costs import Costs, count_costs
from outrider.cli.bench_rows import ROWS, Row, Run
from outrider.cli.flags import Model
from outrider.cli.loading import load
from outrider.errors import OptionError
from outrider.host import usable_cores
from outrider.loading import ModelFiles, Progress, plan_memory
from outrider.options import EngineOptions
from outrider.service import Service

_SPIN_SECONDS = 0.01  # after which the engine's threads sleep
_ROW_NAMES = ", ".join(row.name for row in ROWS)
_DEFAULT_ROWS = ",".join(row.name for row in ROWS if row.is_default)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The figures of one row. The attributes are also the JSON keys."""

    name: str
    work: str
    tokens: int
    tokens_per_second: float  # the median of `runs`
    spread: float  # the fastest less the slowest, over the median
    runs: list[float]
    python_share: float | None  # the time outside the kernels, over all the time; the median of the runs
    kernel_seconds: dict[str, float] | None  # by kind of kernel, the largest first; the mean of the runs
    kernel_bytes: dict[str, int]  # the weights and state that a run must read, by kind of kernel
    kernel_operations: dict[str, int]  # its multiplications and additions
    bandwidth: float | None  # bytes per second that the threads can read; the median of a reading after each run
    seconds: float  # the mean of the runs
    drafted_by_depth: list[int]  # over all the runs
    accepted_by_depth: list[int]


def bench(
    model: Model,
    *,
    names: Annotated[
        str,
        typer.Option("--rows", metavar="NAMES", help=f"all, or some of {_ROW_NAMES}, with commas between."),
    ] = _DEFAULT_ROWS,
    repeats: Annotated[int, typer.Option("--repeats", metavar="N", min=1, help="Timed runs, after a warm-up.")] = 5,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also print each kernel's time against its roofline.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with the profile.")] = False,
    options: EngineOptions,
) -> None:
    """Measure speed, in tokens per second. Speculation and the prefix cache are off unless a row is about them."""
    selected = _select(names)
    files = ModelFiles(model, options.chat_template, options.revision)
    rows, skipped = _split_by_fit(files, options, selected)
    measurements: list[Measurement] = []
    setup: dict[str, Any] = {}
    bandwidth = Bandwidth(options.threads or usable_cores()) if profile or as_json else None
    for changes, group in itertools.groupby(rows, lambda row: row.options):
        with load(files, dataclasses.replace(options, **changes)) as service:
            setup = setup or _describe_setup(service)
            measurements += [_measure(service, row, repeats, bandwidth) for row in group]
    if as_json:
        found = [dataclasses.asdict(measurement) for measurement in measurements]
        output.write_json({**setup, "repeats": repeats, "rows": found, "skipped": skipped})
        return
    _write_speeds(measurements)
    _write_acceptance(measurements)
    for name, reason in skipped.items():
        output.note(f"Skipped: {name} {reason}.")
    if profile:
        _write_profile(measurements)


def _summarise(row: Row, runs: Sequence[Run], costs: Costs, bandwidths: Sequence[float]) -> Measurement:
    speeds = [run.num_tokens / run.seconds for run in runs]
    median = statistics.median(speeds)
    shares = []
    kernels: Counter[str] = Counter()
    for run in runs:
        if run.kernel_seconds is not None:
            shares.append(1 - sum(run.kernel_seconds.values()) / run.seconds)
            kernels.update(run.kernel_seconds)
    return Measurement(
        name=row.name,
        work=row.work,
        tokens=runs[0].num_tokens,
        tokens_per_second=median,
        spread=(max(speeds) - min(speeds)) / median,
        runs=speeds,
        python_share=statistics.median(shares) if shares else None,
        kernel_seconds={kind: seconds / len(runs) for kind, seconds in kernels.most_common()} if shares else None,
        kernel_bytes=dict(costs.read_bytes),
        kernel_operations=dict(costs.operations),
        bandwidth=statistics.median(bandwidths) if bandwidths else None,
        seconds=statistics.mean(run.seconds for run in runs),
        drafted_by_depth=_add_up(stats.drafted_by_depth for run in runs for stats in run.stats),
        accepted_by_depth=_add_up(stats.accepted_by_depth for run in runs for stats in run.stats),
    )


def _add_up(counts: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in itertools.zip_longest(*counts, fillvalue=0)]


def _select(names: str) -> list[Row]:
    wanted = {name.strip().replace("_", "-") for name in names.split(",")}
    if not wanted <= {"all", *(row.name for row in ROWS)}:
        raise refuse("--rows", f"all, or some of {_ROW_NAMES}", names)
    return [row for row in ROWS if wanted & {"all", row.name}]


def _split_by_fit(files: ModelFiles, options: EngineOptions, rows: list[Row]) -> tuple[list[Row], dict[str, str]]:
    """The rows that can run, and why each of the others cannot."""
    skipped: dict[str, str] = {}
    for changes, group in itertools.groupby(rows, lambda row: row.options):
        capacity = plan_memory(files, dataclasses.replace(options, **changes)).capacity
        skipped |= {row.name: reason for row in group if (reason := row.skip_reason(capacity))}
    if len(skipped) == len(rows):
        raise OptionError(f"Nothing can be measured: {'; '.join(f'{name} {why}' for name, why in skipped.items())}.")
    return [row for row in rows if row.name not in skipped], skipped


def _describe_setup(service: Service) -> dict[str, Any]:
    return {
        "model": service.name,
        "weights": service.plan.target.weights_format,
        "kv_cache_dtype": service.plan.options.kv_cache_dtype,
        "threads": service.threads,
        "isa": service.isa,
    }


def _measure(service: Service, row: Row, repeats: int, bandwidth: Bandwidth | None) -> Measurement:
    runs: list[Run] = []
    bandwidths = []
    with Progress().bar(row.name) as update:
        for index in range(1 + repeats):
            update(index, 1 + repeats)
            runs.append(row.run(service))
            if bandwidth and index and runs[-1].kernel_seconds:
                time.sleep(_SPIN_SECONDS)
                bandwidths.append(bandwidth.measure())
    costs = count_costs(service.plan.target, runs[-1].steps) if runs[-1].kernel_seconds else Costs()
    return _summarise(row, runs[1:], costs, bandwidths)  # the first run touches the pools' pages


def _write_speeds(measurements: Sequence[Measurement]) -> None:
    rows = [
        (
            each.name,
            each.work,
            f"{each.tokens_per_second:,.1f}",
            f"{min(each.runs):,.1f} to {max(each.runs):,.1f}",
            f"{each.spread:.0%}",
            "" if each.python_share is None else f"{each.python_share:.1%}",
        )
        for each in measurements
    ]
    output.write_table(("row", "work", "tokens/s", "range", "spread", "in Python"), rows, numeric=(2, 3, 4, 5))


def _write_acceptance(measurements: Sequence[Measurement]) -> None:
    for each in measurements:
        counts = enumerate(zip(each.drafted_by_depth, each.accepted_by_depth, strict=True), 1)
        if rows := [(str(depth), f"{made:,}", f"{kept:,}", f"{kept / made:.0%}") for depth, (made, kept) in counts]:
            output.write("\n")
            output.write_table(("depth", "drafted", "accepted", "share"), rows, numeric=(0, 1, 2, 3))


def _write_profile(measurements: Sequence[Measurement]) -> None:
    for each in measurements:
        if each.kernel_seconds is None:
            continue
        lines = [
            (kind, seconds, each.kernel_bytes.get(kind, 0), each.kernel_operations.get(kind, 0))
            for kind, seconds in each.kernel_seconds.items()
        ]
        lines.append(("outside the kernels", each.seconds - sum(each.kernel_seconds.values()), 0, 0))
        lines.append(("all", each.seconds, sum(each.kernel_bytes.values()), sum(each.kernel_operations.values())))
        output.write("\n")
        output.write_table(
            (each.name, "ms/token", "share", "MB/token", "roofline ms", "of roofline", "Gop/s"),
            [_profile_cells(each, *line) for line in lines],
            numeric=range(1, 7),
        )
        assert each.bandwidth
        output.write(f"The roofline is the time to read those bytes at the measured {each.bandwidth / 1e9:.1f} GB/s.\n")


def _profile_cells(each: Measurement, kind: str, seconds: float, read_bytes: int, operations: int) -> list[str]:
    cells = [kind, f"{1000 * seconds / each.tokens:,.3f}", f"{seconds / each.seconds:.1%}"]
    if not (read_bytes and each.bandwidth):
        return cells
    least_seconds = read_bytes / each.bandwidth
    return [
        *cells,
        f"{read_bytes / each.tokens / 1e6:,.2f}",
        f"{1000 * least_seconds / each.tokens:,.3f}",
        f"{least_seconds / seconds:.0%}",
        f"{operations / seconds / 1e9:,.1f}",
    ]
