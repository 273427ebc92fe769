"""Measures `outrider serve` on loopback, with the official OpenAI client. Needs the test extra.

speed: one streaming client against the library, in turns. Both are timed from the call to the last token.
soak: many concurrent requests, a third of which hang up, with the server's memory as they go.
"""

import argparse
import asyncio
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import openai

from benchmarks import machine
from benchmarks.servers import serve
from outrider import LLM, SamplingParams

STORY = [{"role": "user", "content": "Tell me a long story."}]
CLIENTS, ROUNDS = 64, 10
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


@contextmanager
def serving(model: str, *flags: str) -> Iterator[str]:
    place = Path(model).absolute() if Path(model).exists() else model  # the server runs in another folder
    with serve([sys.executable, "-m", "outrider", "serve", place, *flags]) as server:
        yield server.url


def metric(url: str, name: str) -> float:
    with urlopen(f"{url}/metrics") as response:
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", response.read().decode(), re.MULTILINE)))


def speed(model: str, num_tokens: int, repeats: int) -> None:
    """Speculation is off, as its depth follows the clock and would differ between the two."""
    with serving(model, "--speculate=off") as url, LLM(model, speculate="off") as llm:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        fields = {"max_tokens": num_tokens, "temperature": 0}

        def library() -> str:
            return "".join(piece.text for piece in llm.stream(STORY, SamplingParams(ignore_eos=True, **fields)))

        def http() -> str:
            chunks = client.chat.completions.create(
                model=model, messages=STORY, stream=True, extra_body={"ignore_eos": True}, **fields
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        if library() != http():
            sys.exit("The two texts differ.")
        rates: dict[str, list[float]] = {"library": [], "http": []}
        for repeat in range(repeats):
            for run in (library, http) if repeat % 2 else (http, library):
                time.sleep(0.1)  # for the other engine's threads to stop spinning
                start = time.perf_counter()
                run()
                rates[run.__name__].append(num_tokens / (time.perf_counter() - start))
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values):.1f} tokens/s ({min(values):.1f} to {max(values):.1f})")
    ratios = [ours / theirs for ours, theirs in zip(rates["http"], rates["library"], strict=True)]
    print(f"http / library, the median of {repeats} pairs: {statistics.median(ratios):.3f}")


async def soak(url: str, num_requests: int) -> None:
    rng, seats = random.Random(0), asyncio.Semaphore(CLIENTS)

    async def ask(client: openai.AsyncOpenAI, index: int) -> None:
        text = " ".join(str(rng.randrange(1000)) for _ in range(rng.randrange(1, 8)))
        messages = [{"role": "system", "content": f"You are number {index % 20}."}, {"role": "user", "content": text}]
        fields = {"model": "any", "messages": messages, "max_tokens": 6, "logprobs": index % 5 == 0}
        if index % 7 == 0:
            fields["extra_body"] = {"json_schema": SCHEMA | {"title": str(index)}, "max_reasoning_tokens": 0}
        async with seats:
            if index % 3 == 0:
                async with await client.chat.completions.create(**fields | {"max_tokens": 500}, stream=True) as stream:
                    for _ in range(1 + index % 2):  # in the queue, or after its first token
                        await anext(stream)
            elif index % 2:
                await client.chat.completions.create(**fields)
            else:
                async for _ in await client.chat.completions.create(**fields, stream=True):
                    pass

    print("requests  resident MiB  cache MiB  blocks held")
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        step = num_requests // ROUNDS
        for done in range(step, num_requests + 1, step):
            await asyncio.gather(*(ask(client, index) for index in range(done - step, done)))
            await asyncio.sleep(0.5)
            names = "process_resident_memory_bytes", "outrider_cache_bytes_used", "outrider_kv_blocks_used"
            resident, cache, blocks = (metric(url, name) for name in names)
            print(f"{done:8}  {resident / 2**20:12.1f}  {cache / 2**20:9.1f}  {blocks:11.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["speed", "soak"])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=256, help="of each answer, for speed")
    parser.add_argument("--repeats", type=int, default=9, help="for speed")
    parser.add_argument("--requests", type=int, default=5000, help="for soak")
    args = parser.parse_args()
    print(machine.cpu_name())
    if args.work == "speed":
        speed(args.model, args.tokens, args.repeats)
    else:
        with serving(args.model, "--cache-memory=32M", "--threads=1") as url:
            asyncio.run(soak(url, args.requests))


if __name__ == "__main__":
    main()
