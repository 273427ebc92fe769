"""Measures embeddings per second with all-MiniLM-L6-v2, Outrider and its peers in turns. Run it on an idle machine."""

import argparse
import random
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import embedders, machine
from benchmarks.embedders import Embed
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import default_work_dir
from outrider.backends.native.device import choose_isa
from outrider.host import usable_cores

OURS, REFERENCE = "Outrider", ("sentence-transformers", "f32, batches of 1")
LIKE_ACCURACY = 0.999  # the least cosine to the reference that any text may have
WORKS = {"sentences": (5, 30, 256), "passages": (60, 170, 48)}  # the fewest and most words of a text, and the texts
_PROSE = Path(__file__).parents[1] / "tests/models/gpl-3.txt"

Engines = dict[tuple[str, str], Embed]  # by engine and setting


class Row(NamedTuple):
    engine: str
    setting: str
    cosine: float
    rates: list[float]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add = parser.add_argument
    add("--peer-bin", type=Path, metavar="DIR", help="a llama.cpp build's programs (default: leave it out)")
    add("--works", nargs="+", choices=WORKS, default=list(WORKS), help="default: both")
    add("--texts", type=int, choices=range(1, 2049), metavar="N", help="default: 256 sentences, 48 passages")
    add("--threads", type=int, choices=range(1, 1025), default=usable_cores(), metavar="N", help="for every engine")
    add("--repeats", type=int, choices=range(1, 100), default=5, metavar="N", help="default: 5")
    add("--work-dir", type=Path, default=default_work_dir(), metavar="DIR", help="for the peers' model files")
    return parser.parse_args()


def open_engines(arguments: argparse.Namespace, stack: ExitStack) -> Engines:
    threads, folder = arguments.threads, arguments.work_dir.expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        OURS: embedders.outrider(threads, stack),
        "sentence-transformers": embedders.sentence_transformers(threads),
        "ONNX Runtime": embedders.onnx_runtime(threads, folder),
    }
    if arguments.peer_bin:
        settings["llama.cpp"] = embedders.llama_cpp(threads, folder, arguments.peer_bin.expanduser().absolute(), stack)
    return {(engine, setting): embed for engine, own in settings.items() for setting, embed in own}


def draw_texts(fewest: int, most: int, count: int) -> list[str]:
    """Runs of prose that fit the model's context, so that no engine cuts one."""
    words, rng, tokenizer, texts = _PROSE.read_text().split(), random.Random(0), embedders.load_tokenizer(), []
    while len(texts) < count:
        start = rng.randrange(len(words) - most)
        text = " ".join(words[start : start + rng.randint(fewest, most)])
        texts += [text] * (len(tokenizer.encode(text)) < embedders.CONTEXT)
    return texts


def measure(engines: Engines, texts: list[str], repeats: int) -> list[Row]:
    """The run that gives the cosines also warms each engine up."""
    vectors = {key: np.asarray(embed(texts), np.float64) for key, embed in engines.items()}
    units = {key: own / np.linalg.norm(own, axis=1, keepdims=True) for key, own in vectors.items()}
    rows = [Row(*key, (own * units[REFERENCE]).sum(1).min(), []) for key, own in units.items()]
    for turn in range(repeats):
        for row in rows[:: -1 if turn % 2 else 1]:
            machine.wait_until_idle()
            began = time.perf_counter()
            engines[row.engine, row.setting](texts)
            row.rates.append(len(texts) / (time.perf_counter() - began))
    return rows


def report(rows: list[Row]) -> None:
    """Each engine's fastest setting of like accuracy, and any faster one that falls short of it."""
    print("| engine | setting | least cosine | embeddings/s |\n|---|---|---|---|")
    best: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: -row.rate):
        if row.engine not in best:
            spread = f"{row.rate:.1f} ({min(row.rates):.1f}-{max(row.rates):.1f})"
            print(f"| {row.engine} | {row.setting} | {row.cosine:.5f} | {spread} |")
            if row.cosine >= LIKE_ACCURACY:
                best[row.engine] = row
    if OURS not in best:
        raise BenchmarkError(f"Outrider's least cosine is under {LIKE_ACCURACY}.")
    ours, peer = best.pop(OURS), next(iter(best.values()))
    print(f"\nOutrider over {peer.engine}, the fastest at a cosine of {LIKE_ACCURACY}: {ours.rate / peer.rate:.2f}x")


def main() -> None:
    arguments = parse_arguments()
    print(f"{machine.cpu_name()}; threads: {arguments.threads}; {choose_isa()} kernels.")
    with ExitStack() as stack:
        engines = open_engines(arguments, stack)
        for name in arguments.works:
            fewest, most, count = WORKS[name]
            texts = draw_texts(fewest, most, arguments.texts or count)
            tokens = statistics.mean(map(len, embedders.load_tokenizer().encode_batch(texts)))
            print(f"\n{len(texts)} {name} of {tokens:.0f} tokens on average; the median of {arguments.repeats}.\n")
            report(measure(engines, texts, arguments.repeats))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, ImportError) as error:
        sys.exit(f"{error}" + ' Install the peers with: pip install ".[bench]"' * isinstance(error, ImportError))
