"""OpenAI's completions."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, ClassVar

from pydantic import Field

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.choice_events import ChoicesEncoder, finish_fields
from outrider.server.protocols.choices import FOREIGN_FIELDS, ChoicesRequest
from outrider.server.protocols.encoding import finite
from outrider.server.protocols.fields import MOST_CHOICES, Items, TopCount
from outrider.service import Delta, GenerationRequest, Outputs
from outrider.service.echo import Echo, count_characters
from outrider.text import Infill, PromptSource

_DEFAULT_MAX_TOKENS = 16  # OpenAI's; a base model may never end
_OURS = ("echo", "prompt_logprobs")  # the other routes refuse these


class CompletionRequest(ChoicesRequest):
    """The body of /v1/completions."""

    refused: ClassVar = {name: advice for name, advice in FOREIGN_FIELDS.items() if name not in _OURS}
    prompt: str | Annotated[Items[int], Field(min_length=1)] | Items[str] | Items[Items[int]]
    suffix: str = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    prompt_logprobs: TopCount | None = None  # vLLM's
    best_of: int | None = None

    def translate(self) -> GenerationRequest:
        prompts = self._prompts()
        if not prompts:
            raise RequestError("prompt must not be empty.")
        if len(prompts) * self.n > MOST_CHOICES:
            raise RequestError(f"prompt has {len(prompts)} items and n is {self.n}: over {MOST_CHOICES} choices.")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported. Use n.")
        wants_echo = self.echo or self.prompt_logprobs is not None
        if self.max_tokens == 0 and not wants_echo:
            raise RequestError("max_tokens must be at least 1, not 0, unless echo or prompt_logprobs is given.")
        counts = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        params = self.params(
            max_tokens=self.max_tokens or _DEFAULT_MAX_TOKENS,
            stop=self.stop,
            logprobs=self.logprobs,
            prompt_logprobs=max(counts, default=None),
            json_schema=self.response_format.as_schema(),
        )
        return GenerationRequest(
            [self._infill(prompt) for prompt in prompts] if self.suffix else prompts,
            params,
            self.stream,
            self.n,
            wants_tokens=self.logprobs is not None,
            outputs=Outputs(tokens=self.max_tokens != 0),
            wants_echo=wants_echo,
        )

    def _prompts(self) -> list[PromptSource]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        token_ids = [item for item in self.prompt if isinstance(item, int)]
        return [token_ids] if token_ids else [item for item in self.prompt if not isinstance(item, int)]

    def _infill(self, prefix: PromptSource) -> Infill:
        if not isinstance(prefix, str):
            raise RequestError("With suffix, prompt must be text, not token ids.")
        if self.echo:
            raise RequestError("Give echo or suffix, not both.")
        return Infill(prefix, self.suffix)


class CompletionEncoder(ChoicesEncoder):
    """The `Encoder` of completions."""

    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    nothing_new: ClassVar = {"text": ""}

    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model)
        self._request = request
        self._offsets: Counter[int] = Counter()  # by choice: the characters that its tokens have begun

    def whole_choice(self, delta: Delta) -> Json:
        request, echo = self._request, delta.echo if self._request.echo else None
        logprobs = None if request.logprobs is None else self._logprobs(delta, echo)
        choice = {"index": delta.choice, "text": (echo.text if echo else "") + delta.text, "logprobs": logprobs}
        if delta.echo and (count := request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = _by_id(delta.echo, count)
        return choice | finish_fields(delta.result)

    def chunk_choices(self, delta: Delta) -> list[Json]:
        return [self.whole_choice(delta)] if delta.text or delta.tokens or delta.echo or delta.result else []

    def _logprobs(self, delta: Delta, echo: Echo | None) -> Json:
        """The likeliest tokens are listed as they are encoded, as there may be millions."""
        rows: list[tuple[bytes, float | None, int]] = []
        if echo:
            rows = [(data, finite(score.chosen) if score else None, offset) for _, data, offset, score in echo.tokens]
            self._offsets[delta.choice] = len(echo.text)
        for token in delta.tokens:
            rows.append((token.data, finite(token.logprob), self._offsets[delta.choice]))
            self._offsets[delta.choice] += count_characters(token.data)
        tops = chain(_tops(echo, self._request.logprobs) if echo else (), (token.top for token in delta.tokens))
        return {
            "tokens": [_spelled(data) for data, _, _ in rows],
            "token_logprobs": [logprob for _, logprob, _ in rows],
            "top_logprobs": (
                None if top is None else {_spelled(data): finite(logprob) for data, logprob in top} for top in tops
            ),
            "text_offset": [offset for _, _, offset in rows],
        }


def _tops(echo: Echo, count: int | None) -> Iterator[list[tuple[bytes, float]] | None]:
    for *_, score in echo.tokens:
        yield [(echo.rivals[rival], logprob) for rival, logprob in score.top[:count]] if score else None


def _by_id(echo: Echo, count: int) -> Iterator[Json | None]:
    """Each token and its likeliest rivals, as vLLM lists them. Only those among the likeliest have a rank."""

    def entry(data: bytes, logprob: float, rank: int | None) -> Json:
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": _spelled(data)}

    for token_id, data, _, score in echo.tokens:
        if score is None:
            yield None
            continue
        ranked = enumerate(score.top[:count], 1)
        rivals = {str(rival): entry(echo.rivals[rival], logprob, rank) for rank, (rival, logprob) in ranked}
        yield {str(token_id): entry(data, score.chosen, None)} | rivals


def _spelled(data: bytes) -> str:
    """A token's text. Part of a character is spelled as OpenAI does, which keeps the keys of `top_logprobs` apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
