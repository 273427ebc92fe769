"""The Python interface."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import Event
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from outrider.checks import flag
from outrider.errors import RequestError
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.results import Piece, Result
from outrider.sampling import SamplingParams
from outrider.service import Delta, Generation, GenerationRequest, Service, need_generation, need_pooling, open_service
from outrider.text import Conversation, PromptSource, Tokenizer
from outrider.text.prompt_builder import check_ids, is_token_id

Prompt = str | Sequence[int]
Objects = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None
EachParams = SamplingParams | Sequence[SamplingParams] | None  # for all of a batch, or for each
Distribution = list[tuple[int, float]]
_How = tuple[Objects | None, ToolChoice, bool, Mapping[str, Any] | None, bool]  # the keywords of `chat`


class LLM:
    """A loaded model. Any number of threads may call it, and their requests share its steps.

    `model` is a Hugging Face repo id, a folder, a GGUF file or Ollama's name, and `options` are the engine options.
    `progress` turns the bars for download, loading and batches on or off; by default they show on a terminal.
    """

    def __init__(self, model: str | os.PathLike[str], *, progress: bool | None = None, **options: Any) -> None:
        self._progress = Progress(None if progress is None else flag("progress", progress))
        self._loaded = open_service(model, EngineOptions(**options), self._progress)
        if (log := logging.getLogger("outrider")).isEnabledFor(logging.INFO):  # the line may start a GPU's driver
            log.info("%s", self._loaded.summary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Writes out the disk cache, and frees the model's memory. Requests that are still running fail."""
        self._loaded.close()

    def generate(self, prompts: Prompt | Sequence[Prompt], params: EachParams = None) -> list[Result]:
        """Completes raw prompts, and gives a result for each, in order.

        A lone text, or a lone list of token ids, is one prompt. Every prompt is checked before any runs.
        """
        return self._run(self._prepare_prompts(prompts, params))

    def chat(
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
        """The assistant's next turn in one conversation. Messages, tools and tool_choice have OpenAI's shapes.

        With `continue_final_message`, the result is the rest of the final message, which is the assistant's.
        """
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        return self._run([self._prepare_chat(messages, params, how)])[0]

    def chat_batch(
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
        """The assistant's next turn in each conversation, in order. The keywords are `chat`'s, and apply to all.

        A lone list of messages is one conversation. Every conversation is checked before any runs.
        """
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        return self._run(self._prepare_chats(conversations, params, how))

    def stream(
        self,
        prompt: Prompt | Objects,
        params: SamplingParams | None = None,
        *,
        tools: Objects | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Iterator[Piece]:
        """The output for a prompt or a conversation, as it is written.

        It starts with the first piece asked for, and dropping it cancels it.
        """
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message
        return self._pieces(self._prepare_stream(prompt, params, how))

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """A vector for each text, as [texts, width], pooled and normalised as the model's files say.

        A text that is too long is refused, unless `truncate` allows its end to be cut off. `dimensions` keeps only
        the first so many. `prompt_name` puts one of the model's own prompts, such as "query", before each text.
        """
        service, truncate = need_pooling(self._loaded), flag("truncate", truncate)
        with self._progress.bar("Embedding") as update:
            return service.embed(
                texts, truncate=truncate, dimensions=dimensions, prompt_name=prompt_name, on_progress=update
            ).values

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A score for each document, in order. The higher, the better it answers the query."""
        service, truncate = need_pooling(self._loaded), flag("truncate", truncate)
        with self._progress.bar("Reranking") as update:
            return service.rerank(query, documents, truncate=truncate, on_progress=update).values

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The logits of a prompt, as [tokens, vocab]. Row i scores the token after token i."""
        return self._logits(self._prepare_logits(prompt))

    def verify_batch(self, prefix: Prompt, draft_tokens: Sequence[int]) -> list[Distribution]:
        """The plain softmax after the prefix and after each draft, as a `speculation.TargetModel` gives it."""
        return self._distributions(self._logits(self._prepare_drafts(prefix, draft_tokens, every_position=True)))

    def draft_distribution(self, prefix: Prompt, draft_tokens: Sequence[int]) -> Distribution:
        """The plain softmax after the prefix and all the drafts, as a `speculation.DraftModel` gives it."""
        return self._distributions(self._logits(self._prepare_drafts(prefix, draft_tokens, every_position=False)))[0]

    def export_prefix(self, token_ids: Prompt, *, cache_salt: str | None = None) -> bytes:
        """The state from which a prompt that begins with these tokens resumes. It is computed if it is not cached."""
        return self._service.export_prefix(self._service.raw_token_ids(token_ids), cache_salt)

    def import_prefix(self, blob: bytes, *, cache_salt: str | None = None) -> int:
        """Puts exported state in the prefix cache, and returns how many tokens it covers."""
        return self._service.import_prefix(blob, cache_salt)

    def tokenize(self, text: str) -> list[int]:
        """A text's token ids as a raw prompt has them, with what the tokenizer adds, such as a BOS."""
        return self._tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        tokenizer, size = self._tokenizer, self._loaded.plan.circuit.vocab_size
        return tokenizer.decode(check_ids(token_ids, size, "detokenize takes a list of token ids"))

    @property
    def _service(self) -> Service:
        return need_generation(self._loaded)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._loaded.prompts.need_tokenizer() if isinstance(self._loaded, Service) else self._loaded.tokenizer

    # The first half of each call, which checks and tokenizes, and waits for nothing. `AsyncLLM` uses these too.

    def _prepare(
        self, prompt: PromptSource, params: Any, abandoned: Event | None = None, *, streams: bool = False
    ) -> Generation:
        request = GenerationRequest([prompt], SamplingParams() if params is None else params, streams)
        return self._service.prepare(request, abandoned)[0]

    def _prepare_chat(self, messages: Objects, params: Any, how: _How, abandoned: Event | None = None) -> Generation:
        return self._prepare(Conversation.checked(messages, *how), params, abandoned)

    def _prepare_prompts(self, prompts: object, params: EachParams, abandoned: Event | None = None) -> list[Generation]:
        batch = _as_batch(prompts, is_token_id)
        return _each("prompts", batch, params, lambda prompt, own: self._prepare(prompt, own, abandoned))

    def _prepare_chats(
        self, conversations: object, params: EachParams, how: _How, abandoned: Event | None = None
    ) -> list[Generation]:
        batch = _as_batch(conversations, lambda first: isinstance(first, Mapping))
        return _each("conversations", batch, params, lambda chat, own: self._prepare_chat(chat, own, how, abandoned))

    def _prepare_stream(self, prompt: Any, params: SamplingParams | None, how: _How) -> Generation:
        tools, tool_choice, _, chat_template_kwargs, continue_final_message = how
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = Conversation.checked(prompt, *how)
        elif continue_final_message:
            raise RequestError("continue_final_message needs a conversation, not a raw prompt.")
        elif tools is not None or tool_choice is not None or chat_template_kwargs is not None:
            raise RequestError("tool_choice, tools and chat_template_kwargs need a conversation, not a raw prompt.")
        return self._prepare(prompt, params, streams=True)

    def _prepare_logits(self, prompt: Prompt) -> Generation:
        token_ids = self._service.raw_token_ids(prompt)
        return self._service.prepare_logits(token_ids, len(token_ids))

    def _prepare_drafts(self, prefix: Prompt, draft_tokens: Sequence[int], *, every_position: bool) -> Generation:
        service = self._service
        drafts = service.prompts.check_ids(draft_tokens, "draft_tokens must be a list of token ids")
        return service.prepare_logits(service.raw_token_ids(prefix) + drafts, 1 + len(drafts) * every_position)

    def _distributions(self, logits: NDArray[np.float32]) -> list[Distribution]:
        tokenizer = self._service.prompts.tokenizer
        logits = logits[:, : tokenizer.size if tokenizer else None]
        weights = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
        return [list(enumerate((row / row.sum()).tolist())) for row in weights]

    def _logits(self, generation: Generation) -> NDArray[np.float32]:
        self._run([generation])
        assert generation.logits is not None
        return generation.logits

    def _pieces(self, generation: Generation) -> Iterator[Piece]:
        try:
            self._service.start([generation])
            yield from map(as_piece, generation.deltas())
        finally:
            generation.cancel()

    def _run(self, generations: list[Generation]) -> list[Result]:
        results: list[Result] = []
        try:
            self._service.start(generations)
            with (self._progress if len(generations) > 1 else Progress(False)).bar("Generating") as update:
                for generation in generations:
                    update(len(results), len(generations))
                    results.append(generation.result())
        finally:
            for generation in generations:
                generation.cancel()
        return results


def as_piece(delta: Delta) -> Piece:
    return Piece(
        text=delta.text,
        reasoning=delta.reasoning,
        tool_calls=delta.tool_calls,
        token_ids=delta.token_ids,
        result=delta.result,
    )


def _as_batch(items: object, is_part_of_one: Callable[[object], bool]) -> Sequence[Any]:
    if isinstance(items, np.ndarray):
        items = items.tolist()
    if not isinstance(items, list | tuple) or (items and is_part_of_one(items[0])):
        return [items]
    return items


def _each(
    name: str, batch: Sequence[Any], params: EachParams, prepare: Callable[[Any, Any], Generation]
) -> list[Generation]:
    each = list(params) if isinstance(params, list | tuple) else [params] * len(batch)
    if len(each) != len(batch):
        raise RequestError(f"There are {len(batch)} {name} and {len(each)} SamplingParams. Give one, or one each.")
    generations = []
    for index, (item, own_params) in enumerate(zip(batch, each, strict=True)):
        try:
            generations.append(prepare(item, own_params))
        except RequestError as error:
            raise RequestError(f"{name}[{index}]: {error}" if len(batch) > 1 else str(error)) from None
    return generations
