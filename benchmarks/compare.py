"""Measures Outrider and its peers in turns, and prints Markdown tables. Run it on an otherwise idle machine."""

import argparse
import importlib.util
import logging
import signal
import sys
import time
from pathlib import Path

from benchmarks import machine, report, rows
from benchmarks.engines import Engine
from benchmarks.engines.openvino import OpenVino
from benchmarks.engines.ours import Outrider
from benchmarks.engines.programs import Programs
from benchmarks.errors import BenchmarkError
from benchmarks.results import Comparison
from benchmarks.rows import WORK_NAMES, Bench
from benchmarks.work_dir import MODELS, WorkDir, default_work_dir
from benchmarks.works import KV_TYPE
from outrider import OutriderError
from outrider.backends.native.device import choose_isa
from outrider.host import usable_cores

log = logging.getLogger("benchmarks")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--peer-bin", type=_path, metavar="DIR", help="an ik_llama.cpp or llama.cpp build's programs (default: none)")
    add("--openvino", type=_path, metavar="DIR", help="a virtual environment with OpenVINO GenAI (default: none)")
    add("--no-llama-cpp-python", action="store_true", help="leave that peer out")
    add("--models", nargs="+", choices=MODELS, default=["hybrid", "s360"], help="s is SmolLM2 (default: hybrid s360)")
    add("--bits", nargs="+", type=int, choices=(8, 4), default=[8, 4], help="q8 and Q8_0, q4 and Q4_0 (default: both)")
    add("--works", nargs="+", choices=WORK_NAMES, default=WORK_NAMES, help="in this order (default: all)")
    add("--threads", type=_count, default=usable_cores(), metavar="N", help="for every engine (default: %(default)s)")
    add("--repeats", type=_count, default=5, metavar="N", help="timed runs per engine and row (default: %(default)s)")
    add("--json", type=_path, metavar="FILE", help="a new file for every sample, written after each row")
    add("--work-dir", type=_path, default=default_work_dir(), metavar="DIR", help="for models (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.exists() or not arguments.json.parent.is_dir()):
        parser.error(f"--json takes a new file in a folder that exists, not {arguments.json}")
    return arguments


def open_bench(arguments: argparse.Namespace) -> Bench:
    work_dir = WorkDir(arguments.work_dir, arguments.peer_bin)
    peers: list[Engine] = []
    if arguments.peer_bin:
        peers.append(Programs(arguments.peer_bin, work_dir, arguments.threads))
    if arguments.openvino:
        peers.append(OpenVino(arguments.openvino, work_dir, arguments.threads))
    if not arguments.no_llama_cpp_python:
        if not importlib.util.find_spec("llama_cpp"):
            raise BenchmarkError(
                "llama-cpp-python is missing. Run pip install '.[bench]', or pass --no-llama-cpp-python."
            )
        from benchmarks.engines.binding import Binding

        peers.append(Binding(work_dir, arguments.threads))
    return Bench(Outrider(work_dir, arguments.threads), peers, arguments.threads, arguments.repeats)


def compare(arguments: argparse.Namespace) -> None:
    """A row that fails does not stop the others, and a run that is stopped keeps the rows that it finished."""
    chosen = rows.choose(arguments.models, arguments.bits, arguments.works)
    if not chosen:
        raise BenchmarkError("No row is left: edit runs only on s360, and agent and context only on hybrid.")
    bench = open_bench(arguments)
    for model, bits in dict.fromkeys(row[:2] for row in chosen):  # first, so that a missing tool stops the run at once
        for engine in bench.engines:
            engine.prepare(model, bits)
    versions = {engine.name: engine.version for engine in bench.engines}
    setup = machine.cpu_name(), machine.system_name(), choose_isa(), arguments.threads, KV_TYPE
    comparison, failed, began = Comparison(*setup, versions, rows=[]), [], time.monotonic()
    try:
        for index, (model, bits, work) in enumerate(chosen, 1):
            name = f"{model} {work} at {bits} bits"
            log.info("Row %d of %d, after %.0f s: %s", index, len(chosen), time.monotonic() - began, name)
            try:
                comparison.rows.append(bench.measure(model, bits, work))
            except BenchmarkError as error:
                log.error("  It failed. %s", error)
                failed.append(name)
            if arguments.json:
                comparison.write(arguments.json)
    finally:
        if comparison.rows:
            print(report.to_markdown(comparison))
    if failed:
        raise BenchmarkError(f"These rows failed: {'; '.join(failed)}.")


def main() -> int:
    arguments = parse_arguments()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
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
