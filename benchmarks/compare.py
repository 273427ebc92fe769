"""Measures Outrider and its peers in turns, and prints a Markdown table. Run it on an otherwise idle machine."""

import argparse
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from benchmarks import machine, report, turns
from benchmarks.engines import Engine
from benchmarks.engines.ours import Outrider
from benchmarks.engines.programs import Programs
from benchmarks.errors import BenchmarkError
from benchmarks.results import Comparison, Row
from benchmarks.work_dir import MODELS, WorkDir, default_work_dir
from benchmarks.works import KV_TYPE, WORKS
from outrider import OutriderError
from outrider.host import usable_cores

log = logging.getLogger("benchmarks")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--peer-bin", type=_path, metavar="DIR", help="an ik_llama.cpp or llama.cpp build's programs (default: none)")
    add("--no-llama-cpp-python", action="store_true", help="leave that peer out")
    add("--models", nargs="+", choices=MODELS, default=["hybrid", "s360"], help="s is SmolLM2 (default: hybrid s360)")
    add("--bits", nargs="+", type=int, choices=(8, 4), default=[8, 4], help="q8 and Q8_0, q4 and Q4_0 (default: both)")
    add("--works", nargs="+", choices=WORKS, default=list(WORKS), help="long takes most of the time (default: all)")
    add("--threads", type=_count, default=usable_cores(), metavar="N", help="for every engine (default: %(default)s)")
    add("--repeats", type=_count, default=5, metavar="N", help="timed runs per engine and row (default: %(default)s)")
    add("--json", type=_path, metavar="FILE", help="also write every sample here")
    add("--work-dir", type=_path, default=default_work_dir(), metavar="DIR", help="for models (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json takes a file in a folder that exists, not {arguments.json}")
    return arguments


def open_engines(arguments: argparse.Namespace) -> list[Engine]:
    work_dir = WorkDir(arguments.work_dir, arguments.peer_bin)
    engines: list[Engine] = [Outrider(work_dir, arguments.threads)]
    if arguments.peer_bin:
        engines.append(Programs(arguments.peer_bin, work_dir, arguments.threads))
    if not arguments.no_llama_cpp_python:
        if not importlib.util.find_spec("llama_cpp"):
            raise BenchmarkError(
                "llama-cpp-python is missing. Run pip install '.[bench]', or pass --no-llama-cpp-python."
            )
        from benchmarks.engines.binding import Binding

        engines.append(Binding(work_dir, arguments.threads))
    return engines


def measure_rows(engines: list[Engine], arguments: argparse.Namespace) -> Iterator[Row]:
    variants = list(product(arguments.models, arguments.bits))
    for (model, bits), engine in product(variants, engines):  # first, so that a missing tool stops the run at once
        engine.prepare(model, bits)
    for model, bits in variants:
        with ExitStack() as stack:
            timers = {engine.name: stack.enter_context(engine.load(model, bits)) for engine in engines}
            for work in arguments.works:
                log.info("%s, %d bits, %s", model, bits, work)
                measured = turns.measure(WORKS[work], timers, arguments.repeats, machine.wait_until_idle)
                yield Row(model, bits, work, measured)


def compare(arguments: argparse.Namespace) -> None:
    """A run that fails or is interrupted still reports the rows that it finished."""
    engines = open_engines(arguments)
    rows: list[Row] = []
    try:
        for row in measure_rows(engines, arguments):
            rows.append(row)
    finally:
        if rows:
            versions = {engine.name: engine.version for engine in engines}
            comparison = Comparison(
                machine.cpu_name(), machine.system_name(), arguments.threads, KV_TYPE, arguments.repeats, versions, rows
            )
            print(report.to_markdown(comparison))
            if arguments.json:
                arguments.json.write_text(report.to_json(comparison))


def main() -> int:
    arguments = parse_arguments()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        compare(arguments)
    except (BenchmarkError, OutriderError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number from 1 up, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
