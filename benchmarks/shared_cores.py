"""Measures a chat model and an embedding model that run at once: alone, taking turns, and fighting for the cores."""

import argparse
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from outrider.engine.turns import Turns
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.service import GenerationRequest, need_generation, need_pooling, open_service

TEXTS = ["The quick brown fox jumps over the lazy dog. " * 10] * 8
REPLY = SamplingParams(max_tokens=32, ignore_eos=True, temperature=0)


def rates(works: list[Callable[[], int]], seconds: float) -> list[float]:
    """Each one's tokens per second, while all run."""
    ended = threading.Event()

    def repeat(work: Callable[[], int]) -> float:
        began, tokens, rate = time.perf_counter(), 0, 0.0
        while True:
            tokens += work()
            if ended.is_set() and rate:  # on a slow machine, the first piece of work may outlast the time
                return rate
            rate = tokens / (time.perf_counter() - began)

    with ThreadPoolExecutor(len(works)) as threads:
        results = threads.map(repeat, works)
        time.sleep(seconds)
        ended.set()
        return list(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args, options = parser.parse_args(), EngineOptions(speculate="off", memory=4 << 30)
    with (
        open_service(args.chat, options, Progress(False)) as chat,
        open_service(args.embedder, options, Progress(False)) as embedder,
    ):

        def write() -> int:
            [generation] = need_generation(chat).submit(GenerationRequest(["Once upon a time"], REPLY, streams=True))
            generation.watch(lambda: token_times.append(time.perf_counter()))
            return len(generation.result().token_ids)

        def embed() -> int:
            return sum(need_pooling(embedder).embed(TEXTS).token_counts)

        rounds: dict[str, list[list[float]]] = {"alone": [], "taking turns": [], "fighting": []}
        token_times: list[float] = []

        def longest_pause() -> float:
            """Between two of the chat's tokens, since this was last asked."""
            seconds = max(later - earlier for earlier, later in pairwise(token_times))
            token_times.clear()
            return seconds

        for _ in range(args.rounds):
            alone = [*rates([write], args.seconds / 2), *rates([embed], args.seconds / 2)]
            rounds["alone"].append([*alone, longest_pause()])
            for name, turns in (("taking turns", Turns()), ("fighting", None)):
                chat.turn.turns = embedder.turn.turns = turns
                rounds[name].append([*rates([write, embed], args.seconds), longest_pause()])
    medians = {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in rounds.items()}
    for name, (written, embedded, pause) in medians.items():
        shares = written / medians["alone"][0], embedded / medians["alone"][1]
        print(
            f"{name:13} chat {written:6.1f} tokens/s ({shares[0]:.0%}), longest pause {1000 * pause:3.0f} ms, "
            f"embeddings {embedded:6.0f} ({shares[1]:.0%})"
        )


if __name__ == "__main__":
    main()
