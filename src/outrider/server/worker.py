"""Runs requests on one engine, for an event loop that it never blocks."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from outrider.errors import ContextError, OutriderError
from outrider.server.client import EngineLoad, ModelInfo, Started, UnavailableError
from outrider.server.long_prompts import check_sample
from outrider.service import Delta, Generation, GenerationRequest, Service
from outrider.text import Conversation

T = TypeVar("T")

# The engine's threads have every core, so each time that the event loop or a client wakes, it delays a step.
_PAUSE_SECONDS = 0.03


class Worker:
    """An `EngineClient` in this process."""

    def __init__(self, service: Service) -> None:
        capacity = service.plan.capacity
        self.model_info = ModelInfo(service.name, capacity.max_context, capacity.max_seqs)
        self.is_ready = True
        self._service = service
        self._threads = ThreadPoolExecutor(4, "outrider-text")
        # The texts of /tokenize have no bound, so they get threads for which no generation waits.
        self._tokenizing = ThreadPoolExecutor(2, "outrider-tokens")

    def close(self) -> None:
        self.is_ready = False
        self._service.close()

    async def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        running = await asyncio.get_running_loop().run_in_executor(self._threads, self._prepare, request)
        if not self.is_ready:
            raise UnavailableError("The server is shutting down.")
        self._service.start(running)
        wakeup = _Wakeup()
        try:
            for generation in running:
                wakeup.attach(generation)
            yield Started(sum(len(generation.prompt_ids) for generation in running[:: request.n]))
            while running:
                await wakeup.wait()
                if deltas := list(self._take(running)):
                    yield deltas
                    if running:
                        await wakeup.pause()
        finally:
            for generation in running:
                generation.cancel()

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self._service.prompts.need_tokenizer()
            return await self._aside(lambda: tokenizer.encode(prompt, add_special_tokens=add_special_tokens))
        return await self._aside(lambda: self._service.prompts.build(prompt).token_ids)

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
        )
        return {0: load}

    async def _aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, work)

    def _prepare(self, request: GenerationRequest) -> list[Generation]:
        try:
            for prompt in request.prompts:
                check_sample(prompt, self._service.prompts, self.model_info.max_context)
            return self._service.prepare(request)
        except ContextError as error:
            error.message = error.message.replace("max_context", "the server's --max-context")
            raise

    def _take(self, running: list[Generation]) -> Iterator[Delta]:
        """The delta of each generation that has one. Those that end leave `running`."""
        try:
            for generation in running[:]:
                if delta := generation.take():
                    if delta.result:
                        running.remove(generation)
                    yield delta
        except OutriderError:
            if self.is_ready:
                raise
            raise UnavailableError("The server is shutting down.") from None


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
