"""A loaded model, which takes requests from any thread."""

import dataclasses
import logging
import weakref
from collections.abc import Sequence
from functools import partial
from threading import Event
from typing import Self

from outrider.backends import Floats
from outrider.backends.registry import BACKENDS
from outrider.cache import PrefixCache
from outrider.engine import Engine, EngineThread, Outputs, PromptImages
from outrider.errors import RequestError
from outrider.loading import ModelFiles, Progress, load
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams, complete, read_defaults
from outrider.service.echo import check_echo_size, find_cue, spell_prompt
from outrider.service.generation import Generation
from outrider.service.request import GenerationRequest
from outrider.service.vision import Vision
from outrider.sizes import format_size
from outrider.text import Prompt
from outrider.text.constraint import constrain
from outrider.text.reply import ReplyReader

_EXPORT_ATTEMPTS = 3


class Service:
    """A loaded model, with its engine on a thread of its own.

    It closes when it is collected, so keep it while its requests run.
    """

    def __init__(self, files: ModelFiles, options: EngineOptions, progress: Progress) -> None:
        self.prompts = files.prompts
        loaded = load(files, options, progress)
        self.name, self.plan = files.name, loaded.plan
        self.max_context, self.max_seqs = self.plan.capacity.max_context, self.plan.capacity.max_seqs
        self._defaults = read_defaults(files.checkpoint.generation_config)
        self._sampling_notice = files.sampling_notice
        self.rerank_prompt = files.checkpoint.text_defaults.rerank_prompt
        tower = self.plan.vision
        self.vision = (
            None
            if isinstance(tower, str)
            else Vision(tower, self.plan.circuit.forward, loaded.backend, files.tokenizer)
        )
        self._thread = EngineThread(loaded.engine, loaded.backend.halt)
        self.turn = self._thread.turn
        self.isa, self.threads = loaded.backend.arithmetic, loaded.backend.threads
        self._gpu_name: str | None = getattr(loaded.backend, "gpu_name", None)
        self._finalizer = weakref.finalize(self, self._thread.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the engine and fails what still runs. It waits for the disk cache, but not for a step to end."""
        self._finalizer()
        if self.vision:
            self.vision.close()

    @property
    def summary(self) -> str:
        """The start-up line."""
        capacity, lora = self.plan.capacity, self.plan.options.lora
        name = self.name if lora is None else f"{self.name} with {lora}"
        return (
            f"{name}: {self.plan.circuit.family}, {self.plan.target.weights_format} weights, "
            f"{self.plan.options.kv_cache_dtype} KV, context {capacity.max_context:,}, "
            f"{self.threads} thread{'s' * (self.threads > 1)} ({self.isa}), "
            f"speculation {' + '.join(self.plan.drafter_names) or 'off'}, "
            f"{self._about_images()}up to {format_size(self.plan.total_bytes)}"
            + f", with {format_size(self.plan.mapped_bytes)} of weights mapped" * bool(self.plan.mapped_bytes)
            + self._about_gpu()
        )

    def _about_images(self) -> str:
        tower = self.plan.vision
        return "" if isinstance(tower, str) else f"images of up to {tower.processor.max_tokens:,} tokens, "

    def _about_gpu(self) -> str:
        plan = self.plan
        if plan.gpu:
            on_cpu = f"; on the CPU: {', '.join(plan.cpu_work)}" * bool(plan.cpu_work)
            return f", and {format_size(plan.gpu_bytes)} on {self._gpu_name}{on_cpu}"
        for backend, kind in BACKENDS.items():
            if plan.options.is_on_cpu and kind.gpu and (name := kind.gpu.find()):
                return f"; --backend {backend} would use the {name}"
        return ""

    @property
    def engine(self) -> Engine:
        """The engine, which belongs to its thread: while a request runs, only its counts may be read."""
        assert self._thread.engine
        return self._thread.engine

    def submit(self, request: GenerationRequest) -> list[Generation]:
        """Checks a request and starts it. There is a generation for each choice."""
        generations = self.prepare(request)
        self.start(generations)
        return generations

    def prepare(self, request: GenerationRequest, abandoned: Event | None = None) -> list[Generation]:
        """The first half of `submit`: renders, tokenizes and checks a request on this thread, and starts nothing.

        It gives up once `abandoned` is set, as a slow grammar for each of many choices can take a minute.
        """
        if not isinstance(request.params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(request.params).__name__}.")
        each_params = _reseeded(complete(request.params, self._defaults), request.n)
        generations: list[Generation] = []
        for source in request.prompts:
            with self.plan.tokenizing() as most_tokens:
                prompt = self.prompts.build(source, most_tokens)
            self.plan.check_length(
                prompt.token_ids, room_for_output=request.outputs.tokens and request.params.max_tokens != 0
            )
            self.prompts.check_params(request.params)
            if request.wants_echo:
                num_tokens = sum(len(each.prompt_ids) for each in generations) + request.n * len(prompt.token_ids)
                check_echo_size(num_tokens, request.params.prompt_logprobs or 0)
            images = self._place_images(prompt)
            for params in each_params:
                if abandoned and abandoned.is_set():
                    raise RequestError("The request was cancelled.")
                generations.append(self._generation(request, len(generations), prompt, images, params))
        if request.params.temperature is None and request.params.max_tokens != 0 and (notice := self._sampling_notice):
            self._sampling_notice = None
            logging.getLogger(__name__).warning("%s", notice)
        return generations

    def start(self, generations: Sequence[Generation]) -> None:
        """The second half of `submit`. The generations reach the scheduler together, in order."""
        self._thread.submit([generation.engine_request() for generation in generations])

    def raw_token_ids(self, prompt: object) -> list[int]:
        """The checked token ids of a text or of token ids, for `logits` and `export_prefix`."""
        with self.plan.tokenizing() as most_tokens:
            return self.prompts.from_raw(prompt, most_tokens)

    def prepare_logits(self, prompt: list[int], num_rows: int, salt: str | None = None) -> Generation:
        """The first half of `logits`: a generation that has them once it has ended."""
        self.plan.check_length(prompt, room_for_output=0)
        params = SamplingParams(seed=0, cache_salt=salt)
        return Generation(prompt, params, Outputs(logit_rows=num_rows), boundaries=(len(prompt) - num_rows,))

    def logits(self, prompt: list[int], num_rows: int, salt: str | None = None) -> Floats:
        """The logits of the prompt's last `num_rows` tokens."""
        generation = self.prepare_logits(prompt, num_rows, salt)
        try:
            self.start([generation])
            generation.result()
        finally:
            generation.cancel()
        assert generation.logits is not None
        return generation.logits

    def export_prefix(self, prompt: list[int], salt: str | None) -> bytes:
        """The cached state of a prompt, as a blob. It is computed if need be."""
        if len(prompt) < 2:
            raise RequestError("A prefix needs at least 2 tokens, as the state of its last is never kept.")
        self._thread.call(_need_cache)
        for _ in range(_EXPORT_ATTEMPTS):
            self.logits(prompt, 1, salt)  # leaves the state in the cache, unless another request evicts it at once
            if blob := self._thread.call(lambda engine: _need_cache(engine).export(salt or "", prompt[:-1])):
                return blob
        raise self._thread.call(lambda engine: _need_cache(engine).too_small(len(prompt) - 1))

    def import_prefix(self, blob: bytes, salt: str | None) -> int:
        """Puts a blob's state in the cache, and returns how many tokens it covers."""
        salt = SamplingParams(cache_salt=salt).cache_salt
        return self._thread.call(lambda engine: _need_cache(engine).import_(salt or "", blob))

    def _place_images(self, prompt: Prompt) -> PromptImages | None:
        if not prompt.images:
            return None
        if self.vision is None:
            raise RequestError(f"{self.name} cannot see images: {self.plan.vision}.")
        return self.vision.place(prompt)

    def _generation(
        self,
        request: GenerationRequest,
        choice: int,
        prompt: Prompt,
        images: PromptImages | None,
        params: SamplingParams,
    ) -> Generation:
        if params.max_reasoning_tokens is not None and not prompt.reply:
            raise RequestError("max_reasoning_tokens needs a conversation: a raw prompt has no reasoning.")
        assert params.seed is not None
        tokenizer, grammars = self.prompts.tokenizer, self.prompts.grammars
        boundaries = prompt.boundaries if self.plan.capacity.cache_blocks else ()
        if tokenizer and params.prompt_logprobs is not None:
            boundaries += find_cue(tokenizer, prompt.token_ids)
        source, echo = request.prompts[choice // request.n], None
        if request.wants_echo:
            text = source if isinstance(source, str) else None
            echo = partial(spell_prompt, self.prompts.need_tokenizer(), text, prompt.token_ids)
        return Generation(
            prompt.token_ids,
            params,
            request.outputs,
            reader=ReplyReader(tokenizer, prompt, params.stop, params.seed) if tokenizer else None,
            constraint=constrain(grammars, prompt, params) if grammars else None,
            end_tokens=() if params.ignore_eos else self.prompts.end_tokens | prompt.end_tokens,
            boundaries=boundaries,
            images=images,
            choice=choice,
            streams=request.streams,
            token_bytes=self.prompts.need_tokenizer().token_bytes if request.wants_tokens else None,
            spell_prompt=echo,
            is_prompt_trimmed=prompt.is_trimmed,
        )


def _reseeded(params: SamplingParams, count: int) -> list[SamplingParams]:
    """`count` copies, whose seeds count up and wrap around after the largest."""
    assert params.seed is not None
    seeds = (seed if seed < 2**64 else seed - 2**64 for seed in range(params.seed + 1, params.seed + count))
    return [params, *(dataclasses.replace(params, seed=seed) for seed in seeds)]


def _need_cache(engine: Engine) -> PrefixCache:
    if engine.cache is None:
        raise RequestError("This needs the prefix cache, which is off or has no memory.")
    return engine.cache
