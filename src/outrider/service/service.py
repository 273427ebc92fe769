"""Loads a model, and takes requests for it from any thread."""

import weakref
from collections.abc import Sequence
from typing import Self

from outrider import host
from outrider.backends import Floats
from outrider.cache import PrefixCache
from outrider.engine import Engine, EngineThread, Outputs, Request
from outrider.errors import RequestError
from outrider.loading import ModelFiles, Progress, load
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams, complete, read_defaults
from outrider.service.generation import Generation
from outrider.service.prompts import Prompts
from outrider.sizes import format_size
from outrider.text.chat import ChatPrompt
from outrider.text.constraint import ReplyConstraint
from outrider.text.formats import ReplyFormat
from outrider.text.reply import ReplyReader, Turn
from outrider.text.tools import Toolbox

_EXPORT_ATTEMPTS = 3


class Service:
    """It closes when it is collected, so keep it while its requests run."""

    def __init__(
        self, files: ModelFiles, options: EngineOptions, progress: Progress, prompts: Prompts | None = None
    ) -> None:
        """A caller that already has the model's `prompts` saves building its tokenizer again."""
        self.prompts = prompts or Prompts(files.checkpoint, files.circuit.vocab_size, files.tokenizer)
        self.threads = options.threads or host.usable_cores()
        loaded = load(files, options, progress)
        self.name, self.plan = files.name, loaded.plan
        self._defaults = read_defaults(files.checkpoint.generation_config)
        self._thread = EngineThread(loaded.engine, loaded.backend.halt)
        self.isa = loaded.backend.arithmetic
        self._finalizer = weakref.finalize(self, self._thread.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the disk cache to be written, but not for a step to end."""
        self._finalizer()

    @property
    def summary(self) -> str:
        """The start-up line."""
        capacity = self.plan.capacity
        return (
            f"{self.name}: {self.plan.circuit.family}, {self.plan.target.weights_format} weights, "
            f"{self.plan.options.kv_cache_dtype} KV, context {capacity.max_context:,}, "
            f"{self.threads} thread{'s' * (self.threads > 1)} ({self.isa}), "
            f"speculation {' + '.join(self.plan.drafter_names) or 'off'}, "
            f"up to {format_size(self.plan.total_bytes)}"
        )

    @property
    def engine(self) -> Engine:
        """It belongs to the engine's thread: while a request runs, only its counts may be read."""
        assert self._thread.engine
        return self._thread.engine

    def prepare(self, prompt: list[int], params: SamplingParams, *, streams: bool = False) -> Request:
        """Checks a request, and starts nothing. The prompt comes from `prompts`."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}.")
        self.plan.check_length(prompt, room_for_output=1)
        self.prompts.check_params(params)
        params = complete(params, self._defaults)
        assert params.seed is not None
        turn = prompt.turn if isinstance(prompt, ChatPrompt) else None
        if params.max_reasoning_tokens is not None and not turn:
            raise RequestError("max_reasoning_tokens needs a conversation: a raw prompt has no reasoning.")
        tokenizer = self.prompts.tokenizer
        reader = ReplyReader(tokenizer, prompt, turn, params.stop, params.seed) if tokenizer else None
        constraint = self._constraint(params, prompt, turn) if tokenizer else None
        end_tokens = () if params.ignore_eos else self.prompts.end_tokens
        boundaries = prompt.boundaries if isinstance(prompt, ChatPrompt) and self.plan.capacity.cache_blocks else ()
        generation = Generation(params, reader, streams=streams)
        return Request(prompt, params, end_tokens, generation, boundaries=boundaries, constraint=constraint)

    def start(self, requests: Sequence[Request]) -> list[Generation]:
        """Requests from `prepare`, which reach the scheduler together."""
        self._thread.submit(requests)
        return [request.listener for request in requests if isinstance(request.listener, Generation)]

    def logits(self, prompt: list[int], num_rows: int, salt: str | None = None) -> Floats:
        """Those of the prompt's last `num_rows` tokens."""
        self.plan.check_length(prompt, room_for_output=0)
        params = SamplingParams(seed=0, cache_salt=salt)
        generation = Generation(params, None, streams=False)
        self.start(
            [
                Request(
                    prompt, params, (), generation, Outputs(logit_rows=num_rows), boundaries=(len(prompt) - num_rows,)
                )
            ]
        )
        try:
            generation.result()
        finally:
            generation.cancel()
        assert generation.logits is not None
        return generation.logits

    def export_prefix(self, prompt: list[int], salt: str | None) -> bytes:
        if len(prompt) < 2:
            raise RequestError("A prefix needs at least 2 tokens, as the state of its last is never kept.")
        self._thread.call(_need_cache)
        for _ in range(_EXPORT_ATTEMPTS):
            self.logits(prompt, 1, salt)  # leaves the state in the cache, unless another request evicts it at once
            if blob := self._thread.call(lambda engine: _need_cache(engine).export(salt or "", prompt[:-1])):
                return blob
        raise self._thread.call(lambda engine: _need_cache(engine).too_small(len(prompt) - 1))

    def import_prefix(self, blob: bytes, salt: str | None) -> int:
        salt = SamplingParams(cache_salt=salt).cache_salt
        return self._thread.call(lambda engine: _need_cache(engine).import_(salt or "", blob))

    def _constraint(self, params: SamplingParams, prompt: list[int], turn: Turn | None) -> ReplyConstraint | None:
        grammars = self.prompts.grammars
        assert grammars
        form, toolbox = (turn.format, turn.toolbox) if turn else (ReplyFormat(), Toolbox())
        matcher, budget = grammars.compile(params, form, toolbox), params.max_reasoning_tokens
        if not matcher and budget is None:
            return None
        reader = ReplyReader(self.prompts.need_tokenizer(), prompt, turn, (), 0)
        return ReplyConstraint(grammars, reader, form, matcher, budget)


def _need_cache(engine: Engine) -> PrefixCache:
    if engine.cache is None:
        raise RequestError("This needs the prefix cache, which is off or has no memory.")
    return engine.cache
