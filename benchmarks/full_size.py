"""Serves a model of Qwen3.5-35B-A3B's shape from one GGUF file, with Outrider and a peer. It needs Linux.

full: with all the machine's memory, and the file in the page cache.
beyond: beside a ballast that leaves a share of the file's size, and with nothing in the page cache.
"""

import argparse
import logging
import os
import random
import re
import shutil
import signal
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import ballast, machine, make_full_size
from benchmarks.engines.programs import Programs
from benchmarks.errors import BenchmarkError
from benchmarks.make_full_size import FIRST_WORD, TYPES, Recipe
from benchmarks.servers import Server, serve
from benchmarks.work_dir import WorkDir, default_work_dir
from outrider import OutriderError, SamplingParams
from outrider.host import usable_cores
from outrider.loading import ModelFiles, Progress, plan_memory
from outrider.options import EngineOptions
from outrider.service import GenerationRequest, Service
from outrider.sizes import format_size

CONTEXT_TOKENS = 4096
_OPTIONS = {"max_context": CONTEXT_TOKENS, "max_seqs": 1, "prefill_chunk": 512, "speculate": "off"}
_DISK_PER_FILE_BYTE = 2.2  # the file, our packed copy, and a margin

log = logging.getLogger("benchmarks")


@dataclass
class Outcome:
    """One engine on one row. The rates are in tokens per second."""

    first_start_seconds: float | None = None
    start_seconds: float = 0
    peak_bytes: int = 0
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Bench:
    """The file, and what each engine is asked of it."""

    folder: Path
    recipe: Recipe
    threads: int
    repeats: int
    prompt_tokens: int = 512
    decode_steps: int = 64

    @property
    def file(self) -> Path:
        recipe = self.recipe
        return self.folder / f"{'-'.join([*recipe.expert_types, recipe.other_type])}-{recipe.layers}.gguf"

    @property
    def weight_cache(self) -> Path:
        return self.folder / "weights"

    @property
    def our_command(self) -> list[object]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in _OPTIONS.items()]
        return [
            sys.executable,
            "-m",
            "outrider",
            "serve",
            self.file,
            *flags,
            "--no-prefix-cache",
            "--threads",
            self.threads,
        ]

    def requests(self, turn: int) -> list[tuple[list[int], int]]:
        """A prefill and a decode: each one's prompt and the tokens that it asks for. No two turns share a prefix."""
        words = random.Random(turn).choices(range(FIRST_WORD, self.recipe.vocab_size), k=self.prompt_tokens + 1)
        return [(words[1:], 1), (words[:1], self.decode_steps)]

    def make_file(self) -> None:
        if self.file.exists():
            return
        needed, free = round(_DISK_PER_FILE_BYTE * self.recipe.size_bytes), shutil.disk_usage(self.folder).free
        if free < needed:
            raise BenchmarkError(f"This takes {format_size(needed)} in {self.folder}, and {format_size(free)} is free.")
        log.info("Making %s", self.file)
        make_full_size.write(partial := self.file.with_suffix(".partial"), self.recipe)
        partial.rename(self.file)

    def forget_files(self) -> None:
        """No engine is to compete with the pages that the last one left."""
        ballast.drop_from_memory([self.file, *self.weight_cache.glob("*")])

    def measure(self, command: Sequence[object]) -> Outcome:
        """Times whole requests from the client's side, after one turn to warm up."""
        with _timed_start(command) as (server, seconds):
            outcome = Outcome(start_seconds=seconds)
            for turn in range(self.repeats + 1):
                for rates, (prompt, count) in zip((outcome.prefill, outcome.decode), self.requests(turn), strict=True):
                    began = time.perf_counter()
                    outcome.texts.append(_complete(server, prompt, count))
                    if turn:
                        rates.append(max(len(prompt), count) / (time.perf_counter() - began))
            outcome.peak_bytes = _peak_bytes(server)
        return outcome

    def count_experts(self) -> list[float]:
        """The share of all experts that each request of one turn uses. A mapped expert is noted at its first use."""
        files, shares = ModelFiles(self.file), []
        options = _OPTIONS | {"prefix_cache": False, "threads": self.threads}
        too_little = plan_memory(files, EngineOptions(**options, memory=1 << 60)).total_bytes - 1
        for prompt, count in self.requests(1):
            with Service(files, EngineOptions(**options, memory=too_little), Progress(False)) as service:
                params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
                service.submit(GenerationRequest([prompt], params))[0].result()
                used = service.engine.runner.model.packed.mapped.used_parts
                shares.append(statistics.mean(len(used[w]) / w.stack_size for w in used if w.stack_size))
        return shares


def full_row(bench: Bench, peer: Programs | None) -> Iterator[tuple[str, Outcome]]:
    shutil.rmtree(bench.weight_cache, ignore_errors=True)
    ballast.bring_into_memory(bench.file)
    with _timed_start(bench.our_command) as (server, first_seconds):
        first_peak_bytes = _peak_bytes(server)
    log.info("The first start took %.1f s, and at most %s", first_seconds, format_size(first_peak_bytes))
    ballast.drop_from_memory([bench.file])
    ballast.bring_into_memory(next(bench.weight_cache.glob("*.weights")))
    ours = bench.measure(bench.our_command)
    ours.first_start_seconds, ours.peak_bytes = first_seconds, max(ours.peak_bytes, first_peak_bytes)
    yield "Outrider", ours
    for setting in ("mapped", "repacked") if peer else ():
        bench.forget_files()
        ballast.bring_into_memory(bench.file)
        command = peer.server_command(bench.file, CONTEXT_TOKENS, repacks=setting == "repacked")
        yield f"{peer.name}, {setting}", bench.measure(command)


def beyond_row(bench: Bench, peer: Programs | None, share: float) -> Iterator[tuple[str, Outcome]]:
    if not any(bench.weight_cache.glob("*.weights")):
        with serve(bench.our_command):
            pass
    commands = {"Outrider": bench.our_command}
    if peer:  # a repacked copy would not fit
        commands[f"{peer.name}, mapped"] = peer.server_command(bench.file, CONTEXT_TOKENS, repacks=False)
    for name, command in commands.items():
        bench.forget_files()
        with ballast.leaving(round(share * bench.file.stat().st_size)):
            outcome = bench.measure(command)
        yield name, outcome


def run(bench: Bench, peer: Programs | None, rows: Sequence[str], share: float) -> None:
    """Prints each line as soon as it is measured."""
    bench.make_file()
    print(f"{machine.cpu_name()}, {bench.threads} threads. {bench.file.name}, {bench.file.stat().st_size / 1e9:.1f} GB")
    print(f"{peer.name} {peer.version}\n" if peer else "")
    print("| row | engine | first start | later start | peak memory | prefill | decode |\n" + "|---" * 7 + "|")
    texts = []
    for row in rows:
        label = "full size" if row == "full" else f"memory for {share:.0%}"
        for name, outcome in full_row(bench, peer) if row == "full" else beyond_row(bench, peer, share):
            print(f"| {label} | {name} | {' | '.join(_cells(outcome))} |", flush=True)
            texts += [outcome.texts] * (name == "Outrider")
    prefill, decode = bench.count_experts()
    print(f"\nThe prefill uses {prefill:.0%} of the experts, and the decode {decode:.0%}.")
    if len(texts) > 1:
        if texts[0] != texts[1]:
            raise BenchmarkError("Outrider gave other tokens beyond memory.")
        print("Outrider gave the same tokens in both rows.")


@contextmanager
def _timed_start(command: Sequence[object]) -> Iterator[tuple[Server, float]]:
    """A server, and the seconds until it was healthy."""
    began = time.perf_counter()
    with serve(command) as server:
        seconds = time.perf_counter() - began
        if summary := re.search(r"^.* weights, .*$", server.log.read_text(errors="replace"), re.MULTILINE):
            log.info("%s", summary[0])
        yield server, seconds


def _complete(server: Server, prompt: list[int], count: int) -> str:
    body = {"model": "any", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    reply = server.ask("/v1/completions", body)
    usage = reply.get("usage", {})
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), count):
        raise BenchmarkError(f"A request was for {len(prompt)} tokens in and {count} out. The server reports {usage}.")
    return reply["choices"][0]["text"]


def _peak_bytes(server: Server) -> int:
    """Mapped files count, as far as they were in memory at once."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) << 10


def _cells(outcome: Outcome) -> list[str]:
    first = "" if outcome.first_start_seconds is None else f"{outcome.first_start_seconds:.0f} s"
    rates = (f"{statistics.median(r):.3g} ({min(r):.3g}-{max(r):.3g})" for r in (outcome.prefill, outcome.decode))
    return [first, f"{outcome.start_seconds:.1f} s", format_size(outcome.peak_bytes), *rates]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.full_size", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, types = parser.add_argument, {"choices": TYPES, "metavar": "TYPE"}
    add("--peer-bin", type=Path, metavar="DIR", help="an ik_llama.cpp or llama.cpp build's programs (default: none)")
    add("--rows", nargs="+", choices=("full", "beyond"), default=["full", "beyond"], help="default: both")
    add("--experts", nargs="+", default=["IQ3_S"], **types, help="one, or those of gate, up and down (default: IQ3_S)")
    add("--others", default="Q6_K", **types, help="of all other matrices (default: %(default)s)")
    add("--layers", type=int, default=40, metavar="N", help="a multiple of 4 (default: %(default)s)")
    add("--share", type=float, default=0.6, help="of the file's size, that the ballast leaves (default: %(default)s)")
    add("--threads", type=int, default=usable_cores(), metavar="N", help="for every engine (default: %(default)s)")
    add("--repeats", type=int, default=3, metavar="N", help="timed turns per engine and row (default: %(default)s)")
    add("--work-dir", type=Path, default=default_work_dir(), metavar="DIR", help="for files (default: %(default)s)")
    add("--keep", action="store_true", help="leave the file and its packed copy for another run")
    arguments = parser.parse_args()
    if len(arguments.experts) not in (1, 3):
        parser.error("--experts takes one type, or three")
    if arguments.layers % 4 or not min(arguments.share, arguments.layers, arguments.threads, arguments.repeats) > 0:
        parser.error("every number must be above 0, and --layers a multiple of 4")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    folder = arguments.work_dir.expanduser().absolute() / "full-size"
    recipe = Recipe(tuple((arguments.experts * 3)[:3]), arguments.others, arguments.layers)
    bench = Bench(folder, recipe, arguments.threads, arguments.repeats)
    os.environ |= {"OUTRIDER_WEIGHT_CACHE": str(bench.weight_cache), "OUTRIDER_WEIGHT_CACHE_LIMIT": ""}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        peer = arguments.peer_bin and Programs(arguments.peer_bin.absolute(), WorkDir(folder), arguments.threads)
        run(bench, peer, list(dict.fromkeys(arguments.rows)), arguments.share)
    except (BenchmarkError, OutriderError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        if not arguments.keep:
            shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
