"""The pool under seeded disorder. Its threads and timers are real, and its models are stand-ins."""

import asyncio
import math
import random
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from outrider.engine.turns import Turn
from outrider.loading.card import ModelCard
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server import loader
from outrider.server.catalog import Catalog, Entry, Prepared, Source, Terms
from outrider.server.client import ModelInfo, UnavailableError
from outrider.server.model_pool import ModelPool

BUDGET, SIZES = 10, {"a": 10, "b": 5, "c": 5, "d": 4, "e": 1}


class Panic(BaseException):
    """As from a library in Rust."""


class StandIn:
    """A loaded model and its worker. It writes down what the pool must never do."""

    summary = ""

    def __init__(self, name, world):
        self.name, self.world, self.turn = name, world, Turn()

    async def detokenize(self, token_ids):
        await asyncio.sleep(token_ids[0] / 1000)
        if self not in self.world.alive and self.world.pool.is_ready:
            self.world.faults.append("It left while it answered.")
        return self.name

    def close(self):
        time.sleep(0.001)
        self.world.alive.discard(self)


@pytest.fixture
def world(monkeypatch, seed):
    world = SimpleNamespace(rng=random.Random(seed), alive=set(), faults=[], versions=dict.fromkeys(SIZES, ""))
    lock, options = threading.Lock(), EngineOptions(memory=BUDGET, threads=1)

    def load(entry, progress):
        with lock:
            world.alive.add(model := StandIn(entry.name, world))
            if sum(SIZES[each.name] for each in world.alive.copy()) > BUDGET:
                world.faults.append("The budget was passed.")
        try:
            with progress.bar("Loading") as update:
                time.sleep(world.rng.random() / 500)
                update(1, 1)
            if world.rng.random() < 0.15:
                raise world.rng.choice([MemoryError, OSError, Panic])
        except BaseException:
            world.alive.remove(model)
            raise
        return model

    def prepare(entry):
        return Prepared(ModelCard(), ModelInfo(entry.name, 1, 1, memory_bytes=SIZES[entry.name]), options)

    monkeypatch.setattr(Entry, "load", load)
    monkeypatch.setattr(Entry, "_prepare", prepare)
    monkeypatch.setattr(loader, "open_worker", lambda model: model)
    monkeypatch.setattr(loader, "_free_memory", lambda: None)
    sources = {name: Source(lambda name=name: world.versions[name], None) for name in SIZES}
    world.pool = ModelPool(Catalog(Terms(options, SamplingParams()), sources), idle_seconds=0.003)
    yield world
    world.pool.close()


async def ask(world):
    """One request, whose client may hang up at any moment. Gives how it ended."""
    rng = world.rng
    name, action = rng.choice(list(SIZES)), rng.random()
    if action < 0.05:
        world.versions[name] += "."
    try:
        async with asyncio.timeout(rng.random() / 100 if rng.random() < 0.3 else None):
            model = await world.pool.get(name, rng.choice([None, None, 0, 0.001, math.inf]))
            if action > 0.9:
                await model.unload()
            assert await model.detokenize([rng.randrange(3)]) == name
            return "answered"
    except TimeoutError:
        return "hung up"
    except HTTPException as error:
        return "out of memory" if "ran out of memory" in error.detail else "failed"


def run(world, main):
    async def watched():
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: world.faults.append(context))
        async with asyncio.timeout(120):  # only so that a deadlock ends
            await main()

    asyncio.run(watched())
    assert (world.faults, world.alive) == ([], set())


@pytest.mark.parametrize("seed", range(3))
def test_every_request_ends_and_every_model_can_leave(world):
    async def client(outcomes):
        while len(outcomes) < 300 or len(set(outcomes)) < 4:
            outcomes.append(await ask(world))

    async def main():
        outcomes, pool = [], world.pool
        await asyncio.gather(*(client(outcomes) for _ in range(16)))
        while pool._stays:  # one whose client has left may still be loading
            for model in await pool.listed():
                await model.unload()
        assert (pool._residency.residents, pool._residency.waiting, pool._grants) == ({}, [], {})

    run(world, main)


@pytest.mark.parametrize("seed", range(10))
def test_closing_at_any_moment_ends_every_request(world):
    async def client():
        with suppress(UnavailableError):
            while True:
                await ask(world)

    async def main():
        clients = asyncio.gather(*(client() for _ in range(8)))
        await asyncio.sleep(world.rng.random() / 20)
        await asyncio.to_thread(world.pool.close)
        await clients
        await asyncio.sleep(0.01)  # for the timers

    run(world, main)
