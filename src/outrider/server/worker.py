"""Runs requests on one engine, for an event loop that it never blocks."""

import asyncio
import contextlib
import logging
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from outrider.errors import ContextError, OutriderError
from outrider.server.client import EngineLoad, ModelInfo, PoolingRequest, Started, UnavailableError
from outrider.server.offload import Offload
from outrider.server.pooler import Pooler
from outrider.service import Delta, Generation, GenerationRequest, Pooled, Service
from outrider.text import Conversation

T = TypeVar("T")

# The engine's threads have every core, so each time that the event loop or a client wakes, it delays a step.
_PAUSE_SECONDS = 0.03
MOST_COUNTED_TOKENS = 1 << 19  # clients also count texts that do not fit, to see how much to cut


class Worker:
    """An `EngineClient` in this process."""

    def __init__(self, service: Service) -> None:
        self.model_info = ModelInfo.of(service.name, service.plan)
        self.is_ready = True
        self._service = service
        self._threads = ThreadPoolExecutor(4, "outrider-text")
        # The texts of /tokenize may be far over the context, so they get threads for which no generation waits.
        self._tokenizing = ThreadPoolExecutor(2, "outrider-tokens")
        self._offload, self._pooler = Offload(), Pooler(service)
        self._cancelled_tokens = 0

    def close(self) -> None:
        self.is_ready, self._pooler.is_closed = False, True
        self._service.close()

    async def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        running = await self._prepare(request)
        if not self.is_ready:
            raise UnavailableError("The server is shutting down.")
        self._service.start(running)
        wakeup, entries_per_token = _Wakeup(), 1 + (request.params.prompt_logprobs or request.params.logprobs or 0)
        try:
            for generation in running:
                wakeup.attach(generation)
            yield Started(sum(len(generation.prompt_ids) for generation in running[:: request.n]))
            while running:
                await wakeup.wait()
                num_entries = entries_per_token * sum(generation.num_ready_tokens for generation in running)
                deltas, running = await self._offload.run(partial(self._take, running), num_entries)
                if deltas:
                    yield deltas
                    if running:
                        await wakeup.pause()
        finally:
            self._cancel(running)

    async def pool(self, request: PoolingRequest) -> Pooled:
        return await self._pooler.pool(request)

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        return await self._aside(partial(self._tokenize, prompt, add_special_tokens))

    async def detokenize(self, token_ids: list[int]) -> str:
        prompts = self._service.prompts
        tokenizer = prompts.need_tokenizer()
        return await self._aside(lambda: tokenizer.decode(prompts.check_ids(token_ids, "tokens must be token ids")))

    async def loads(self) -> dict[int, EngineLoad]:
        """The engine's load. It may be in mid-step, so this only reads counts."""
        if not self.is_ready:
            return {}
        engine, plan = self._service.engine, self._service.plan
        scheduler, capacity = engine.scheduler, plan.capacity
        load = EngineLoad(
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting),
            slots=capacity.max_seqs,
            kv_blocks_used=capacity.kv_blocks - scheduler.num_free_blocks,
            kv_blocks=capacity.kv_blocks,
            cache_bytes_used=engine.cache.index.used_blocks * plan.block_bytes if engine.cache else 0,
            cache_bytes=capacity.cache_blocks * plan.block_bytes,
            cancelled_tokens=self._cancelled_tokens,
        )
        return {0: load}

    async def _aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, work)

    def _tokenize(self, prompt: Conversation | str, add_special_tokens: bool) -> list[int]:
        prompts = self._service.prompts
        with _naming_the_flag(), self._service.plan.tokenizing() as context:
            most = max(context, MOST_COUNTED_TOKENS)
            if isinstance(prompt, str):
                return prompts.need_tokenizer().encode(prompt, add_special_tokens=add_special_tokens, most_tokens=most)
            return prompts.build(prompt, most).token_ids

    async def _prepare(self, request: GenerationRequest) -> list[Generation]:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        try:
            with _naming_the_flag():
                return await loop.run_in_executor(self._threads, self._service.prepare, request, abandoned)
        finally:
            abandoned.set()

    def _take(self, running: list[Generation]) -> tuple[list[Delta], list[Generation]]:
        """The delta of each generation that has one, and the generations that go on."""
        try:
            taken = {generation: generation.take() for generation in running}
        except OutriderError:
            if self.is_ready:
                raise
            raise UnavailableError("The server is shutting down.") from None
        going_on = [generation for generation, delta in taken.items() if not (delta and delta.result)]
        return [delta for delta in taken.values() if delta], going_on

    def _cancel(self, running: list[Generation]) -> None:
        for generation in running:
            generation.cancel()
        if num_tokens := sum(generation.num_tokens for generation in running):
            self._cancelled_tokens += num_tokens
            logging.getLogger(__name__).info("A request was cancelled after %d new tokens.", num_tokens)


@contextlib.contextmanager
def _naming_the_flag() -> Iterator[None]:
    try:
        yield
    except ContextError as error:
        error.message = error.message.replace("max_context", "the server's --max-context")
        raise


class _Wakeup:
    """Wakes a task from the engine's thread. During a pause, only a generation's end does."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._has_news = self._is_pausing = False

    def attach(self, generation: Generation) -> None:
        reference = weakref.proxy(generation)  # a cycle would keep a long output until the next collection

        def wake() -> None:
            self._has_news = True
            if reference.has_ended or not self._is_pausing:
                self._loop.call_soon_threadsafe(self._woken.set)

        generation.watch(wake)

    async def wait(self) -> None:
        self._is_pausing = False
        if not self._has_news:
            await self._woken.wait()
        self._is_pausing, self._has_news = True, False
        self._woken.clear()

    async def pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PAUSE_SECONDS):
                await self._woken.wait()
        self._woken.clear()
