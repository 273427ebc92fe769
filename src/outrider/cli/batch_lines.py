"""The lines of `outrider batch`: what each asks for, and the result or error that answers it."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import xxhash

from outrider.cli.request_lines import ID_FIELDS, check_fields, read_object, take_prompt
from outrider.cli.wording import explain
from outrider.errors import OutriderError, RequestError
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.service import Generation, GenerationRequest, PoolingService, Service, need_generation
from outrider.text.messages import check_object

Json = dict[str, Any]

_OPENAI_FIELDS = ("method", "url", "body")
_OPENAI_URL = re.compile(r'"url"\s*:\s*"(?:/v1)?/(?:chat/completions|completions|embeddings)"')
_OWN_STATS = ("prompt_tokens", "prefill_seconds", "decode_seconds")  # the others depend on what ran beside a request


class Line(NamedTuple):
    """A line of the input."""

    number: int
    digest: bytes  # of its number and text
    request: Json | RequestError  # or why it cannot be read
    is_openai: bool
    images: tuple[bytes, ...] = ()  # the digests of the files that it names, if its result is stamped


class Answer(NamedTuple):
    """A line of the output."""

    record: Json
    num_tokens: int = 0


class Job(NamedTuple):
    """A line that has been started."""

    generations: list[Generation]
    finish: Callable[[], Answer]  # waits for them, and raises what made one fail

    @property
    def has_ended(self) -> bool:
        return all(generation.has_ended for generation in self.generations)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the lines of one batch share."""

    service: Service | PoolingService
    model: str  # as it was typed
    params: SamplingParams
    template_kwargs: Mapping[str, Any] | None
    is_repeatable: bool  # whether an answer must depend on its line alone, but for its timings

    def defaults(self, line: Line) -> SamplingParams:
        if self.is_repeatable and self.params.seed is None:
            return dataclasses.replace(self.params, seed=int.from_bytes(line.digest[:4]))
        return self.params

    def stats(self, stats: Json) -> Json:
        return {name: stats[name] for name in _OWN_STATS} if self.is_repeatable else stats

    def describe(self, error: Exception) -> str:
        if isinstance(error, OutriderError):
            return explain(error, [self.model], [EngineOptions])  # in a file, sampling options go by their own names
        return f"The request failed with {type(error).__name__}: {error}"


class Format(Protocol):
    """How lines of one kind are run and answered."""

    def start(self, line: Line, request: Json) -> Job: ...

    def refuse(self, line: Line, error: Exception) -> Answer: ...


class OwnFormat:
    """Outrider's own lines: a prompt or messages, with sampling options."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def start(self, line: Line, request: Json) -> Job:
        setting, fields = self._setting, check_fields(request)
        prompt = take_prompt(fields, setting.template_kwargs)
        params = dataclasses.replace(setting.defaults(line), **fields)
        [generation] = need_generation(setting.service).submit(GenerationRequest([prompt], params))

        def finish() -> Answer:
            record = _ids(line.request) | dataclasses.asdict(generation.result())
            return Answer(record | {"stats": setting.stats(record["stats"])}, generation.num_tokens)

        return Job([generation], finish)

    def refuse(self, line: Line, error: Exception) -> Answer:
        return Answer(_ids(line.request) | {"line": line.number, "error": self._setting.describe(error)})


def parse_lines(texts: Iterable[tuple[int, str] | None]) -> Iterator[Line | None]:
    """Each line, and None where `texts` has it. One that cannot be read is taken to be like the one before it."""
    is_openai = False
    for entry in texts:
        if entry is None:
            yield None
            continue
        number, text = entry
        digest = xxhash.xxh3_128_digest(f"{number} {text.strip()}".encode(errors="surrogatepass"))
        request: Json | RequestError
        try:
            request = read_object(text)
            given = {name for name, value in request.items() if value is not None}
            is_openai = not given.isdisjoint(_OPENAI_FIELDS) and given.isdisjoint(("prompt", "messages"))
            check_object(_ids(request), "line")  # one nested too deeply could not be written
        except RequestError as error:
            request, is_openai = error, is_openai or bool(_OPENAI_URL.search(text))
        yield Line(number, digest, request, is_openai)


def has_failed(record: Json) -> bool:
    """Whether a line of output, in either format, is an error."""
    response = record.get("response")
    return bool(record.get("error")) or (isinstance(response, dict) and response.get("status_code") != 200)


def _ids(request: Json | RequestError) -> Json:
    return {name: request[name] for name in ID_FIELDS if name in request} if isinstance(request, dict) else {}
