"""Runs jobs on one engine, for an event loop that it never blocks."""

import asyncio
import contextlib
import dataclasses
import secrets
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from outrider.engine import Logprobs, Request
from outrider.errors import ContextError, OutriderError
from outrider.results import Result
from outrider.server.job import (
    Conversation,
    Description,
    Ending,
    Job,
    Load,
    Prompt,
    Started,
    Token,
    UnavailableError,
    Update,
)
from outrider.server.long_prompts import check_sample
from outrider.service import Delta, Generation, Service

T = TypeVar("T")

# The engine's threads have every core, so each time that the event loop or a client wakes, it delays a step.
_PAUSE_SECONDS = 0.03


class Worker:
    """A `Backend` in this process."""

    def __init__(self, service: Service) -> None:
        capacity = service.plan.capacity
        self.description = Description(service.name, capacity.max_context, capacity.max_seqs)
        self.is_ready = True
        self._service = service
        self._threads = ThreadPoolExecutor(4, "outrider-text")
        self._tokenizing = ThreadPoolExecutor(2, "outrider-tokens")  # its texts have no bound, so no job waits for it

    def close(self) -> None:
        self.is_ready = False
        self._service.close()

    async def run(self, job: Job) -> AsyncGenerator[Started | list[Update], None]:
        requests = await asyncio.get_running_loop().run_in_executor(self._threads, lambda: list(self._prepare(job)))
        if not self.is_ready:
            raise UnavailableError("The server is shutting down.")
        running = dict(enumerate(self._service.start(requests)))
        bell = _Bell()
        try:
            for generation in running.values():
                bell.attach(generation)
            yield Started(sum(len(request.prompt) for request in requests[:: job.n]))
            while running:
                await bell.wait()
                if updates := list(self._collect(job, running)):
                    yield updates
                    if running:
                        await bell.pause()
        finally:
            for generation in running.values():
                generation.cancel()

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self._service.prompts.need_tokenizer()
            return await self._aside(lambda: tokenizer.encode(prompt, add_special_tokens=add_special_tokens))
        return await self._aside(lambda: list(self._token_ids(prompt)))

    async def detokenize(self, token_ids: list[int]) -> str:
        prompts = self._service.prompts
        tokenizer = prompts.need_tokenizer()
        return await self._aside(lambda: tokenizer.decode(prompts.check_ids(token_ids, "tokens must be token ids")))

    async def loads(self) -> dict[int, Load]:
        """The engine may be in mid-step, so this only reads counts."""
        if not self.is_ready:
            return {}
        engine, plan = self._service.engine, self._service.plan
        scheduler, capacity = engine.scheduler, plan.capacity
        load = Load(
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

    def _prepare(self, job: Job) -> Iterator[Request]:
        if job.wants_tokens:
            self._service.prompts.need_tokenizer()
        seed = secrets.randbits(32) if job.params.seed is None else job.params.seed
        seeds = [number if number < 2**64 else number - 2**64 for number in range(seed, seed + job.n)]
        each = [dataclasses.replace(job.params, seed=seed) for seed in seeds]
        streams = job.streams or job.wants_tokens
        try:
            for prompt in job.prompts:
                check_sample(prompt, self._service.prompts, self.description.max_context)
                token_ids = self._token_ids(prompt)
                yield from (self._service.prepare(token_ids, params, streams=streams) for params in each)
        except ContextError as error:
            raise ContextError(str(error).replace("max_context", "the server's --max-context")) from None

    def _token_ids(self, prompt: Prompt) -> list[int]:
        prompts = self._service.prompts
        return prompts.from_chat(**vars(prompt)) if isinstance(prompt, Conversation) else prompts.from_raw(prompt)

    def _collect(self, job: Job, running: dict[int, Generation]) -> Iterator[Update]:
        """Takes those that have ended out of `running`."""
        for choice, generation in list(running.items()):
            result = self._outcome(generation) if generation.has_ended else None
            deltas = generation.take() if job.streams or result else []
            if result and not deltas:  # it does not stream
                text, reasoning, calls = result.text, result.reasoning, result.tool_calls
                ending = Ending(result, generation.stop_string, generation.reasoning_tokens)
                yield Update(choice, text, reasoning, calls, [], ending)
            elif deltas:
                yield self._update(job, choice, generation, deltas)
            if result or (deltas and deltas[-1].piece.result):  # it may have ended since we looked
                del running[choice]

    def _outcome(self, generation: Generation) -> Result:
        try:
            return generation.result()
        except OutriderError:
            if self.is_ready:
                raise
            raise UnavailableError("The server is shutting down.") from None

    def _update(self, job: Job, choice: int, generation: Generation, deltas: Sequence[Delta]) -> Update:
        pieces = [delta.piece for delta in deltas]
        result = pieces[-1].result
        return Update(
            choice,
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            tokens=[token for delta in deltas for token in self._tokens(delta)] if job.wants_tokens else [],
            ending=Ending(result, generation.stop_string, generation.reasoning_tokens) if result else None,
        )

    def _tokens(self, delta: Delta) -> Iterator[Token]:
        token_bytes = self._service.prompts.need_tokenizer().token_bytes

        def data(token_id: int) -> bytes:
            return token_bytes.get(token_id, opens_text=False) or b""

        scores = delta.logprobs or [Logprobs(0.0, [])] * len(delta.drafted)
        for token_id, was_drafted, score in zip(delta.piece.token_ids, delta.drafted, scores, strict=True):
            yield Token(data(token_id), was_drafted, score.chosen, [(data(i), logprob) for i, logprob in score.top])


class _Bell:
    """Wakes a task from the engine's thread. During a pause, only a generation's end does."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._has_news = self._is_pausing = False

    def attach(self, generation: Generation) -> None:
        reference = weakref.proxy(generation)  # a cycle would keep a long output until the next collection

        def ring() -> None:
            self._has_news = True
            if reference.has_ended or not self._is_pausing:
                self._loop.call_soon_threadsafe(self._woken.set)

        generation.watch(ring)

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
