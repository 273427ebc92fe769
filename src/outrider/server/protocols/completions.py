"""OpenAI's completions."""

from collections import Counter
from typing import Annotated, ClassVar

from pydantic import Field

from outrider.errors import RequestError
from outrider.server.job import Job, Json, Prompt, Update
from outrider.server.protocols.choices import FOREIGN_FIELDS, ChoicesReply, ChoicesRequest, finish_fields
from outrider.server.protocols.fields import MOST_CHOICES, Items, TopCount
from outrider.server.protocols.reply import finite

_DEFAULT_MAX_TOKENS = 16  # OpenAI's; a base model may never end


class CompletionRequest(ChoicesRequest):
    refused: ClassVar = FOREIGN_FIELDS | {"suffix": ""}
    prompt: str | Annotated[Items[int], Field(min_length=1)] | Items[str] | Items[Items[int]]
    logprobs: TopCount | None = None
    best_of: int | None = None

    def job(self) -> Job:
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
        return Job(prompts, params, self.stream, self.n, wants_tokens=self.logprobs is not None)

    def _prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        token_ids = [item for item in self.prompt if isinstance(item, int)]
        return [token_ids] if token_ids else [item for item in self.prompt if not isinstance(item, int)]


class CompletionReply(ChoicesReply):
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model)
        self._has_logprobs = request.logprobs is not None
        self._offsets: Counter[int] = Counter()  # by choice: the characters that its tokens have begun

    def whole_choice(self, update: Update) -> Json:
        logprobs = self._logprobs(update) if self._has_logprobs else None
        return {"index": update.choice, "text": update.text, "logprobs": logprobs, **finish_fields(update.ending)}

    def chunk_choices(self, update: Update) -> list[Json]:
        return [self.whole_choice(update)] if update.text or update.tokens or update.ending else []

    def _logprobs(self, update: Update) -> Json:
        offsets = []
        for token in update.tokens:
            offsets.append(self._offsets[update.choice])
            self._offsets[update.choice] += sum(byte & 0xC0 != 0x80 for byte in token.data)
        return {
            "tokens": [_spelled(token.data) for token in update.tokens],
            "token_logprobs": [finite(token.logprob) for token in update.tokens],
            "top_logprobs": [{_spelled(data): finite(logprob) for data, logprob in t.top} for t in update.tokens],
            "text_offset": offsets,
        }


def _spelled(data: bytes) -> str:
    """As OpenAI spells part of a character, which keeps the keys of `top_logprobs` apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
