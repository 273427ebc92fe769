"""`AsyncLLM` and `chat_batch`. `LLM` is the reference for the first, and `chat` for the second."""

import asyncio
import inspect
import threading

import numpy as np
import pytest

from outrider import LLM, AsyncLLM, OutriderError, SamplingParams, async_llm
from outrider.service import PoolingService, Service
from tests.support import GREETING, TINY
from tests.support.chats import tool
from tests.support.pooling_models import TEXTS, write_cross_encoder, write_embedder

SMALL = {"threads": 1, "memory": "1GiB"}
SEEDED = SamplingParams(max_tokens=12, seed=1)
ENDLESS = SamplingParams(ignore_eos=True)
CHATS = [[{"role": "user", "content": text}] for text in ("Hello", "Say Oslo.", "Count to 5.")]


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, **SMALL) as llm:
        yield llm


def using(body, model=TINY, **options):
    async def main():
        async with AsyncLLM(model, **SMALL, **options) as llm:
            return await body(llm)

    return asyncio.run(main())


def ids(results):
    return [result.token_ids for result in results]


@pytest.fixture
def started(monkeypatch):
    """Every generation that has reached an engine."""
    generations, start = [], Service.start
    monkeypatch.setattr(Service, "start", lambda self, some: (start(self, some), generations.extend(some)))
    return generations


async def until(condition):
    async with asyncio.timeout(120):  # only so that a hang ends
        while not condition():
            await asyncio.sleep(0.001)


def test_chat_batch_is_chat_for_each(llm):
    each = [SamplingParams(max_tokens=20, seed=seed) for seed in range(3)]
    how = {"tools": [tool("ping")], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    alone = [llm.chat(chat, params, **how) for chat, params in zip(CHATS, each, strict=True)]
    assert ids(llm.chat_batch(CHATS, each, **how)) == ids(alone) != ids(llm.chat_batch(CHATS, each))
    assert ids(llm.chat_batch(CHATS[0], SEEDED)) == ids([llm.chat(CHATS[0], SEEDED)])
    assert llm.chat_batch([]) == []


def test_chat_batch_checks_all_before_any_runs(llm, started):
    with pytest.raises(OutriderError, match=r"^conversations\[1\]: "):
        llm.chat_batch([CHATS[0], "Hello"])
    with pytest.raises(OutriderError, match="3 conversations and 1 SamplingParams"):
        llm.chat_batch(CHATS, [SEEDED])
    assert not started


def test_the_methods_are_those_of_llm():
    def methods(kind):
        public = [name for name in vars(kind) if name == "__init__" or not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(AsyncLLM) == methods(LLM)


def test_the_answers_are_those_of_llm(llm):
    prefix = list(range(5, 45))

    async def body(other):
        prompts, chats, chat = await asyncio.gather(
            other.generate(["import os", [5, 6]], SEEDED), other.chat_batch(CHATS, SEEDED), other.chat(CHATS[1], SEEDED)
        )
        assert ids(prompts) == ids(llm.generate(["import os", [5, 6]], SEEDED))
        assert ids(chats) == ids(llm.chat_batch(CHATS, SEEDED))
        assert chat.token_ids == chats[1].token_ids
        *pieces, last = [piece async for piece in other.stream(CHATS[0], SamplingParams(temperature=0))]
        assert "".join(piece.text for piece in [*pieces, last]) == last.result.text == GREETING
        assert np.array_equal(await other.logits("def"), llm.logits("def"))
        assert await other.verify_batch("def", [5, 6]) == llm.verify_batch("def", [5, 6])
        assert await other.draft_distribution("def", [5, 6]) == llm.draft_distribution("def", [5, 6])
        assert await other.detokenize(await other.tokenize("Zürich")) == "Zürich"
        blob = await other.export_prefix(prefix, cache_salt="a")
        assert blob == llm.export_prefix(prefix, cache_salt="b")
        assert await other.import_prefix(blob) == llm.import_prefix(blob) == len(prefix) - 1
        assert llm.generate(prefix, SEEDED)[0].stats.cached_tokens == len(prefix) - 1
        with pytest.raises(OutriderError, match=r"prompts\[1\]"):
            await other.generate(["a", [10**6]])

    using(body)


def test_vectors_and_scores_are_those_of_llm(tmp_path_factory):
    embedder, reranker = (write(tmp_path_factory.mktemp("model")) for write in (write_embedder, write_cross_encoder))
    with LLM(embedder, **SMALL) as one, LLM(reranker, **SMALL) as other:
        vectors, scores = one.embed(TEXTS, dimensions=8), other.rerank("Why?", TEXTS)
    assert np.array_equal(using(lambda llm: llm.embed(TEXTS, dimensions=8), embedder), vectors)
    assert np.array_equal(using(lambda llm: llm.rerank("Why?", TEXTS), reranker), scores)


def test_waiting_requests_hold_no_threads_and_end_with_their_tasks(started):
    async def body(llm):
        before = threading.active_count()
        tasks = [asyncio.create_task(llm.generate("def", ENDLESS)) for _ in range(60)]
        tasks += [asyncio.create_task(call) for call in (llm.logits("def"), llm.export_prefix([5, 6, 7]))]
        await until(lambda: len(started) == len(tasks))
        assert threading.active_count() <= before + 4
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(generation.cancelled for generation in started)
        assert len((await llm.generate("def", SEEDED))[0].token_ids) == 12

    using(body, max_seqs=1)


def test_leaving_a_stream_cancels_it(started):
    async def body(llm):
        async for _ in llm.stream("def", ENDLESS):
            break
        await until(lambda: started[0].has_ended)
        assert started[0].cancelled

    using(body)


def test_cancelling_stops_an_embedding(tmp_path, monkeypatch):
    steps, released, step = [], threading.Event(), PoolingService._step
    monkeypatch.setattr(PoolingService, "_step", lambda *args: (steps.append(1), released.wait(), step(*args))[-1])

    async def body(llm):
        task = asyncio.create_task(llm.embed(TEXTS * 400))
        await until(lambda: steps)
        task.cancel()
        await asyncio.wait([task])
        released.set()
        for _ in range(4):  # each takes turns with whatever still runs
            await llm.embed("x")

    using(body, write_embedder(tmp_path))
    assert len(steps) <= 2 + 4


def test_the_loop_runs_during_a_load_and_a_cancelled_load_is_closed(monkeypatch):
    entered, released, closed = threading.Event(), threading.Event(), threading.Event()

    class Slow(LLM):
        def __init__(self, *args, **options):
            entered.set()
            released.wait()
            super().__init__(*args, **options)

        def close(self):
            super().close()
            closed.set()

    async def main():
        task = asyncio.create_task(AsyncLLM(TINY, **SMALL).__aenter__())
        await until(entered.is_set)
        task.cancel()
        await asyncio.wait([task])
        released.set()
        await until(closed.is_set)

    monkeypatch.setattr(async_llm, "LLM", Slow)
    asyncio.run(main())


def test_closing_waits_for_no_queue_and_leaves_no_thread(monkeypatch):
    entered, released = [], threading.Event()
    monkeypatch.setattr(LLM, "tokenize", lambda *_: (entered.append(threading.current_thread()), released.wait()))

    async def main():
        llm = AsyncLLM(TINY, **SMALL)
        tasks = [asyncio.create_task(llm.tokenize("a")) for _ in range(6)]
        await until(lambda: len(entered) == 4)
        closing = asyncio.create_task(llm.close())
        try:
            await until(closing.done)
        finally:
            released.set()
        await asyncio.wait(tasks)
        await until(lambda: not any(thread.is_alive() for thread in entered))
        await llm.close()

    asyncio.run(main())


def test_mistakes_and_closing(tmp_path, started):
    with pytest.raises(OutriderError, match="Did you mean threads"):
        AsyncLLM(TINY, thread=1)
    with pytest.raises(OutriderError, match=r"config\.json"):
        using(None, tmp_path)

    async def main():
        llm = AsyncLLM(TINY, **SMALL)
        early, _ = await asyncio.gather(llm.tokenize("a"), llm.close(), return_exceptions=True)  # during the load
        assert "has been closed" in str(early)
        llm = AsyncLLM(TINY, **SMALL)
        running = asyncio.create_task(llm.generate("def", ENDLESS))
        await until(lambda: started)
        await llm.close()
        for call in (running, llm.tokenize("a")):
            with pytest.raises(OutriderError, match="has been closed"):
                await call

    asyncio.run(main())
