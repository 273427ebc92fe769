"""OpenAI's completions."""

from collections import Counter
from typing import Annotated, ClassVar

from pydantic import Field

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.choice_events import ChoicesEncoder, finish_fields
from outrider.server.protocols.choices import FOREIGN_FIELDS, ChoicesRequest
from outrider.server.protocols.encoding import finite
from outrider.server.protocols.fields import MOST_CHOICES, Items, TopCount
from outrider.service import Delta, GenerationRequest
from outrider.text import PromptSource

_DEFAULT_MAX_TOKENS = 16  # OpenAI's; a base model may never end


class CompletionRequest(ChoicesRequest):
    """The body of /v1/completions."""

    refused: ClassVar = FOREIGN_FIELDS | {"suffix": ""}
    prompt: str | Annotated[Items[int], Field(min_length=1)] | Items[str] | Items[Items[int]]
    logprobs: TopCount | None = None
    best_of: int | None = None

    def translate(self) -> GenerationRequest:
        prompts = self._prompts()
        if not prompts:
            raise RequestError("prompt must not be empty.")
        if len(prompts) * self.n > MOST_CHOICES:
            raise RequestError(f"prompt has {len(prompts)} items and n is {self.n}: over {MOST_CHOICES} choices.")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported. Use n.")
        params = self.params(
            max_tokens=self.max_tokens or _DEFAULT_MAX_TOKENS,
            stop=self.stop,
            logprobs=self.logprobs,
            json_schema=self.response_format.as_schema(),
        )
        return GenerationRequest(prompts, params, self.stream, self.n, wants_tokens=self.logprobs is not None)

    def _prompts(self) -> list[PromptSource]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        token_ids = [item for item in self.prompt if isinstance(item, int)]
        return [token_ids] if token_ids else [item for item in self.prompt if not isinstance(item, int)]


class CompletionEncoder(ChoicesEncoder):
    """The `Encoder` of completions."""

    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"
    nothing_new: ClassVar = {"text": ""}

    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model)
        self._has_logprobs = request.logprobs is not None
        self._offsets: Counter[int] = Counter()  # by choice: the characters that its tokens have begun

    def whole_choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if self._has_logprobs else None
        return {"index": delta.choice, "text": delta.text, "logprobs": logprobs, **finish_fields(delta.result)}

    def chunk_choices(self, delta: Delta) -> list[Json]:
        return [self.whole_choice(delta)] if delta.text or delta.tokens or delta.result else []

    def _logprobs(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in token.data)
        return {
            "tokens": [_spelled(token.data) for token in delta.tokens],
            "token_logprobs": [finite(token.logprob) for token in delta.tokens],
            "top_logprobs": [{_spelled(data): finite(logprob) for data, logprob in t.top} for t in delta.tokens],
            "text_offset": offsets,
        }


def _spelled(data: bytes) -> str:
    """A token's text. Part of a character is spelled as OpenAI does, which keeps the keys of `top_logprobs` apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
