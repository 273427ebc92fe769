"""llama.cpp's /infill and /completion, which editors use to complete code."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from outrider.results import Result
from outrider.server.client import Json
from outrider.server.failures import Failure
from outrider.server.protocols.choices import FOREIGN_FIELDS
from outrider.server.protocols.encoding import COMMENT, data_event
from outrider.server.protocols.fields import Fields, Items, Respellings, SamplingFields, Stops
from outrider.server.protocols.spellings import respell_sampling
from outrider.service import Delta, GenerationRequest, Outputs
from outrider.text import Infill, PromptSource, SourceFile

_USUAL_OUTPUT_TOKENS = 256  # the room that a prompt leaves if the request sets no limit


def _respell_limit(body: Json) -> Json:
    body = dict(body)
    if "max_tokens" in body:
        body.setdefault("n_predict", body.pop("max_tokens"))
    return body


class ExtraFile(Fields):
    text: str
    filename: str = "tmp"


class _Request(SamplingFields):
    refused: ClassVar = FOREIGN_FIELDS
    respellings: ClassVar[Respellings] = (respell_sampling, _respell_limit)
    n_predict: Annotated[int, Field(ge=-2)] = -1  # 0 only reads the prompt into the cache; less is no limit
    stop: Stops | Annotated[str, Field(max_length=1024)] = []
    return_tokens: bool = False
    response_fields: Annotated[Items[str], Field(max_length=64)] = []

    def _generating(self, prompt: PromptSource) -> GenerationRequest:
        params = self.params(max_tokens=self.n_predict if self.n_predict > 0 else None, stop=self.stop)
        return GenerationRequest([prompt], params, self.stream, outputs=Outputs(tokens=self.n_predict != 0))


class RawRequest(_Request):
    """The body of /completion. Its client writes any FIM tokens itself."""

    prompt: str | Items[int]

    def translate(self) -> GenerationRequest:
        return self._generating(self.prompt)


class InfillRequest(_Request):
    """The body of /infill."""

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = []
    prompt: str = ""
    n_indent: Annotated[int, Field(ge=0)] = 0

    def translate(self) -> GenerationRequest:
        infill = Infill(
            self.input_prefix,
            self.input_suffix,
            line=self.prompt,
            files=[SourceFile(file.filename, file.text) for file in self.input_extra],
            least_indent=self.n_indent,
            room=self.n_predict if self.n_predict > 0 else _USUAL_OUTPUT_TOKENS,
        )
        return self._generating(infill)


class ContentEncoder:
    """The `Encoder` of both routes."""

    def __init__(self, request: _Request, model: str) -> None:
        self._request, self._model = request, model
        self._prompt_tokens = self._num_tokens = 0
        self._answer: Json = {}

    def open(self, prompt_tokens: int) -> bytes:
        self._prompt_tokens = prompt_tokens
        return b""

    def add(self, delta: Delta) -> bytes:
        self._num_tokens += len(delta.token_ids)
        if delta.result:
            self._answer = self._last(delta, delta.result)
        is_news = self._request.stream and (delta.text or delta.token_ids)
        return data_event(self._part(delta.text, delta.token_ids)) if is_news else b""

    def keep_alive(self) -> bytes:
        return COMMENT

    def close(self) -> bytes:
        return data_event(self.whole())

    def fail(self, failure: Failure) -> bytes:
        return data_event(failure.for_openai())

    def whole(self) -> Json:
        if not self._request.response_fields:
            return self._answer
        found = {path: _look_up(self._answer, path) for path in self._request.response_fields}
        return {path: value for path, value in found.items() if value is not None}

    def _part(self, text: str, token_ids: list[int]) -> Json:
        counts = {"tokens_predicted": self._num_tokens, "tokens_evaluated": self._prompt_tokens}
        return {"index": 0, "content": text, "tokens": token_ids, "stop": False, **counts}

    def _last(self, delta: Delta, result: Result) -> Json:
        is_whole, stats = not self._request.stream, result.stats
        is_limit = result.finish_reason == "length" or delta.stop_string == ""  # the latter is n_indent's
        return {
            **self._part(result.text * is_whole, result.token_ids * (is_whole and self._request.return_tokens)),
            "stop": True,
            "model": self._model,
            "seed": result.seed,
            "has_new_line": "\n" in result.text,
            "truncated": delta.is_prompt_trimmed,
            "stop_type": "limit" if is_limit else "word" if delta.stop_string else "eos",
            "stopping_word": delta.stop_string or "",
            "tokens_cached": stats.prompt_tokens + max(self._num_tokens - 1, 0),  # at the end, as llama.cpp counts
            "timings": {
                "cache_n": stats.cached_tokens,
                **_timings("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds),
                **_timings("predicted", self._num_tokens, stats.decode_seconds),
            },
        }


def _timings(name: str, num_tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": num_tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(num_tokens, 1),
        f"{name}_per_second": num_tokens / seconds if seconds else 0.0,
    }


def _look_up(value: Any, path: str) -> Any:
    """The value at a path such as timings/prompt_n, or None."""
    for key in path.split("/", 2):
        value = value.get(key) if isinstance(value, dict) else None
    return value
