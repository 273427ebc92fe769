"""Measures how much one request can harm the others on `outrider serve`, and prints each figure beside its bound.

Prefill and over-long prompts run on the hybrid. The loads that only stress the server run on the tests' tiny model.
It needs Linux, and exits with 1 if a figure is out of bounds.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import psutil

from benchmarks import commands, machine
from benchmarks.errors import BenchmarkError
from benchmarks.servers import Server, serve
from benchmarks.work_dir import WorkDir, default_work_dir

TINY = commands.ROOT / "tests/fixtures/qwen35-tiny"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "What is the capital of France?"}]
LONG_TOKENS, SHORT_REPLY_TOKENS, CONTEXT = 4096, 32, 262_144
BIG = {"messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 256, "ignore_eos": True}
STALL_SECONDS = 2

misses: list[str] = []


def report(what: str, value: float, bound: float, unit: str) -> None:
    if value > bound:
        misses.append(what)
    print(f"{what:62} {value:8.2f} {unit:2}  bound {bound:6.2f}  {'MISSED' if value > bound else 'ok'}", flush=True)


@contextmanager
def posting(server: Server, path: str, body: Any, status: int = 200) -> Iterator[HTTPResponse]:
    with closing(server.connect()) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body).encode())
        response = connection.getresponse()
        if response.status != status:
            raise BenchmarkError(f"{path} answered {response.status}, not {status}: {response.read(500)!r}")
        yield response


def seconds_for(server: Server, path: str, body: Any, status: int = 200) -> float:
    """The reply is not parsed, which would hold up this process's probes."""
    began = time.perf_counter()
    with posting(server, path, body, status) as response:
        while response.read(1 << 20):
            pass
    return time.perf_counter() - began


@contextmanager
def sampling(measure: Callable[[], float], pause_seconds: float) -> Iterator[list[float]]:
    """Gives a list, to which another thread adds measurements until the block ends."""
    samples, ended = [measure()], threading.Event()

    def repeat() -> None:
        while not ended.wait(pause_seconds):
            samples.append(measure())

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield samples
        finally:
            ended.set()
        repeating.result()


@contextmanager
def watching_health(server: Server, load: str) -> Iterator[None]:
    def probe(connection: HTTPConnection) -> float:
        began = time.perf_counter()
        connection.request("GET", "/health")
        connection.getresponse().read()
        return time.perf_counter() - began

    with closing(server.connect()) as connection, sampling(lambda: probe(connection), 0.1) as seconds:
        yield
    report(f"slowest /health: {load}", max(seconds), 0.5, "s")


def prefill(server: Server, rounds: int) -> None:
    """Each round runs a long prompt alone, and another during which a chat arrives. Neither is in the cache."""
    rng = random.Random(0)

    def long() -> float:
        return seconds_for(server, TEXT, {"prompt": rng.choices(range(100, 2000), k=LONG_TOKENS), "max_tokens": 1})

    def short(delay_seconds: float = 0) -> float:
        time.sleep(delay_seconds)
        body = {"messages": HI, "max_tokens": SHORT_REPLY_TOKENS, "ignore_eos": True, "stream": True, "logprobs": True}
        began = time.perf_counter()
        with posting(server, CHAT, body | {"cache_salt": str(began)}) as response:
            next(line for line in response if b'"logprob":' in line)
            first = time.perf_counter() - began
            response.read()
        return first

    short()  # maps the weights
    short_alone = statistics.median(short() for _ in range(3))
    alone, shared, firsts = [], [], []
    with watching_health(server, "a long prefill"), ThreadPoolExecutor(1) as pool:
        for index in range(rounds):
            alone.append(long())
            chat = pool.submit(short, alone[-1] * (0.1 + 0.4 * index / rounds))
            shared.append(long())
            firsts.append(chat.result())
    print(f"Alone: the chat's first token {short_alone:.2f} s, the long prompt {statistics.median(alone):.1f} s")
    report(f"first token of a chat during a prefill, slowest of {rounds}", max(firsts), max(1.5, 10 * short_alone), "s")
    loss = statistics.median(ours / its for ours, its in zip(shared, alone, strict=True)) - 1
    report(f"the long prompt's loss, median of {rounds}", 100 * loss, 10, "%")


def emoji(server: Server) -> None:
    text = "\N{GRINNING FACE}" * ((8 << 20) // 4 - 64)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    routes = {TEXT: {"prompt": text}, CHAT: chat, "/v1/responses": {"input": text}, "/v1/messages": chat}
    routes |= {"/v1/messages/count_tokens": chat, "/tokenize": {"prompt": text}}
    bodies = {path: json.dumps(body, ensure_ascii=False).encode() for path, body in routes.items()}
    process, growths = psutil.Process(server.pid), []
    with watching_health(server, "8 MiB of emoji"):
        for path, body in bodies.items():
            with sampling(lambda: process.memory_info().rss, 0.01) as resident:
                report(f"8 MiB of emoji refused: {path}", seconds_for(server, path, body, 400), 2, "s")
            growths.append(max(resident) - resident[0])
    report("8 MiB of emoji refused: most memory added", max(growths) / 1e6, 300, "MB")


def big_replies(server: Server) -> None:
    for streams in (False, True):
        with watching_health(server, f"128 choices x 20 logprobs x 256 tokens{', streamed' * streams}"):
            seconds_for(server, CHAT, BIG | {"stream": streams})


def grammars(server: Server) -> None:
    with watching_health(server, "128 choices with a costly regex"):
        seconds_for(server, TEXT, {"prompt": "def", "n": 128, "max_tokens": 64, "regex": r"(.{10,200}\. ?){5,50}"})


def stalled_readers(server: Server) -> None:
    """A client fills the queue and reads nothing. It counts as stalled once the system's buffers are full too."""
    endless = BIG | {"max_tokens": 30_000, "stream": True}
    with watching_health(server, "a client that stops reading"), posting(server, CHAT, endless):
        began = time.perf_counter()
        while time.perf_counter() - began < 30:
            with suppress(BenchmarkError):  # a 429
                seconds_for(server, TEXT, {"prompt": "def", "n": 16, "max_tokens": 1})
                break
            time.sleep(0.1)
        seconds = time.perf_counter() - began
    report(f"until its place is free, with --stall-seconds {STALL_SECONDS}", seconds, 10, "s")


def no_descriptors(server: Server) -> None:
    process, before = psutil.Process(server.pid), server.log.stat().st_size
    with watching_health(server, "no file descriptors left, on an open connection"), ExitStack() as crowd:
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 8,) * 2)
        for _ in range(64):
            crowd.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        time.sleep(10)
    report("log written in those 10 s", (server.log.stat().st_size - before) / 1e3, 10, "kB")


def unread_log(server: Server) -> None:
    with watching_health(server, "nobody reads stderr"):
        for _ in range(4000):  # twice what a pipe holds
            seconds_for(server, CHAT, {}, 400)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a checkpoint folder; by default the hybrid, which is made once")
    parser.add_argument("--rounds", type=int, default=5, help="of the prefill")
    parser.add_argument("--only", choices=["prefill", "emoji", "server"])
    args = parser.parse_args()
    print(machine.cpu_name())
    command = [sys.executable, "-m", "outrider", "serve"]
    if args.only != "server":
        model = (args.model or WorkDir(default_work_dir()).checkpoint("hybrid")).absolute()
        with serve([*command, model, f"--max-context={CONTEXT}"]) as server:
            if args.only != "emoji":
                prefill(server, args.rounds)
            if args.only != "prefill":
                emoji(server)
    if args.only in (None, "server"):
        with serve([*command, TINY, f"--stall-seconds={STALL_SECONDS}"]) as server:
            for load in (big_replies, grammars, stalled_readers, no_descriptors):
                load(server)
        with serve([*command, TINY], reads_stderr=False) as server:
            unread_log(server)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
