"""The Python interface, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from outrider.checks import flag
from outrider.engine.thread import CLOSED, check_not_forked
from outrider.errors import OutriderError
from outrider.llm import LLM, Distribution, EachParams, Objects, Prompt, ToolChoice, as_piece
from outrider.options import EngineOptions
from outrider.results import Piece, Result
from outrider.sampling import SamplingParams
from outrider.service import Generation, need_pooling

T = TypeVar("T")


class AsyncLLM:
    """`LLM` for an event loop, with the same arguments and methods. Cancelling a task cancels its request.

    The model loads on entering `async with`, or at the first call. `LLM`'s own code prepares each request, on one of a
    few threads; a request that then waits for its tokens holds none.
    """

    def __init__(self, model: str | os.PathLike[str], *, progress: bool | None = None, **options: Any) -> None:
        EngineOptions(**options)  # a mistake shows where it was made
        self._open = partial(LLM, model, progress=progress, **options)
        self._loading: Future[LLM] | None = None
        self._closing: Future[None] | None = None
        self._process = os.getpid()
        self._text_threads = ThreadPoolExecutor(4, "outrider-text")
        self._model_threads = ThreadPoolExecutor(16, "outrider-items")  # these wait for steps, as they feed them

    async def __aenter__(self) -> Self:
        try:
            await self._llm()
        except BaseException:
            self._begin_closing()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Writes out the disk cache, and frees the model's memory. Requests that are still running fail."""
        await asyncio.shield(asyncio.wrap_future(self._begin_closing()))

    async def generate(self, prompts: Prompt | Sequence[Prompt], params: EachParams = None) -> list[Result]:
        return await self._run(lambda llm, gone: llm._prepare_prompts(prompts, params, gone))

    async def chat(
        self,
        messages: Objects,
        params: SamplingParams | None = None,
        *,
        tools: Objects | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Result:
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        return (await self._run(lambda llm, gone: [llm._prepare_chat(messages, params, how, gone)]))[0]

    async def chat_batch(
        self,
        conversations: Objects | Sequence[Objects],
        params: EachParams = None,
        *,
        tools: Objects | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[Result]:
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        return await self._run(lambda llm, gone: llm._prepare_chats(conversations, params, how, gone))

    async def stream(
        self,
        prompt: Prompt | Objects,
        params: SamplingParams | None = None,
        *,
        tools: Objects | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> AsyncGenerator[Piece, None]:
        """A piece has all that is new since the last was taken. Dropping or closing the stream cancels it."""
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        generation = await self._aside(lambda llm, _: llm._prepare_stream(prompt, params, how))
        with _running(await self._llm(), [generation]):
            news = _watch(generation)
            while True:
                await news.wait()
                news.clear()
                if delta := generation.take():
                    yield as_piece(delta)
                    if delta.result:
                        return

    async def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        how: dict[str, Any] = {"truncate": flag("truncate", truncate), "dimensions": dimensions}
        pooled = await self._aside(
            lambda llm, gone: need_pooling(llm._loaded).embed(texts, prompt_name=prompt_name, cancelled=gone, **how),
            self._model_threads,
        )
        return pooled.values

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> NDArray[np.float32]:
        truncate = flag("truncate", truncate)
        pooled = await self._aside(
            lambda llm, gone: need_pooling(llm._loaded).rerank(query, documents, truncate=truncate, cancelled=gone),
            self._model_threads,
        )
        return pooled.values

    async def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        return await self._logits(lambda llm: llm._prepare_logits(prompt))

    async def verify_batch(self, prefix: Prompt, draft_tokens: Sequence[int]) -> list[Distribution]:
        logits = await self._logits(lambda llm: llm._prepare_drafts(prefix, draft_tokens, every_position=True))
        return await self._aside(lambda llm, _: llm._distributions(logits))

    async def draft_distribution(self, prefix: Prompt, draft_tokens: Sequence[int]) -> Distribution:
        logits = await self._logits(lambda llm: llm._prepare_drafts(prefix, draft_tokens, every_position=False))
        return (await self._aside(lambda llm, _: llm._distributions(logits)))[0]

    async def export_prefix(self, token_ids: Prompt, *, cache_salt: str | None = None) -> bytes:
        prompt = await self._aside(lambda llm, _: llm._service.raw_token_ids(token_ids))
        if (await self._llm())._service.plan.capacity.cache_blocks:  # the long part, which can be cancelled
            await self._logits(lambda llm: llm._service.prepare_logits(prompt, 1, cache_salt))
        return await self._aside(lambda llm, _: llm.export_prefix(prompt, cache_salt=cache_salt), self._model_threads)

    async def import_prefix(self, blob: bytes, *, cache_salt: str | None = None) -> int:
        return await self._aside(lambda llm, _: llm.import_prefix(blob, cache_salt=cache_salt), self._model_threads)

    async def tokenize(self, text: str) -> list[int]:
        return await self._aside(lambda llm, _: llm.tokenize(text))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await self._aside(lambda llm, _: llm.detokenize(token_ids))

    async def _llm(self) -> LLM:
        check_not_forked(self._process)
        if not self._closing:
            loading = self._loading = self._loading or self._model_threads.submit(self._open)
            # Other tasks may wait for the same load, so one that is cancelled leaves it alone.
            llm = loading.result() if loading.done() else await asyncio.shield(asyncio.wrap_future(loading))
            if not self._closing:
                return llm
        raise OutriderError(CLOSED)

    def _begin_closing(self) -> Future[None]:
        """A load cannot be interrupted, so one in progress is closed when it ends."""
        loading = self._loading

        def close() -> None:
            if loading and not loading.exception():
                loading.result().close()

        if not self._closing:
            closer = ThreadPoolExecutor(1, "outrider-close")  # the others may have long queues
            self._closing = closer.submit(close)
            for threads in (closer, self._text_threads, self._model_threads):
                threads.shutdown(wait=False)
        return self._closing

    async def _aside(self, work: Callable[[LLM, Event], T], threads: ThreadPoolExecutor | None = None) -> T:
        """Runs on a thread. The event that `work` gets is set once nobody waits for it."""
        llm, gone = await self._llm(), Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(threads or self._text_threads, work, llm, gone)
        finally:
            gone.set()

    async def _run(self, prepare: Callable[[LLM, Event], list[Generation]]) -> list[Result]:
        return await self._finish(await self._aside(prepare))

    async def _logits(self, prepare: Callable[[LLM], Generation]) -> NDArray[np.float32]:
        generation = await self._aside(lambda llm, _: prepare(llm))
        await self._finish([generation])
        assert generation.logits is not None
        return generation.logits

    async def _finish(self, generations: list[Generation]) -> list[Result]:
        results = []
        with _running(await self._llm(), generations):
            for generation in generations:
                news = _watch(generation)
                while not generation.has_ended:
                    await news.wait()
                    news.clear()
                results.append(generation.result())
        return results


@contextmanager
def _running(llm: LLM, generations: list[Generation]) -> Iterator[None]:
    try:
        llm._service.start(generations)
        yield
    finally:
        for generation in generations:
            generation.cancel()


def _watch(generation: Generation) -> asyncio.Event:
    """An event that is set whenever the generation may have news."""
    news = asyncio.Event()
    generation.watch(partial(asyncio.get_running_loop().call_soon_threadsafe, news.set))
    return news
