"""What Ollama's requests share."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from outrider.checks import shown
from outrider.errors import RequestError
from outrider.sampling import SamplingParams
from outrider.server.client import Json
from outrider.server.protocols.fields import (
    Fields,
    SamplingFields,
    Stops,
    TemplateFields,
    TopCount,
    effort_kwargs,
)
from outrider.server.protocols.spellings import respell_sampling
from outrider.service import GenerationRequest
from outrider.text import PromptSource
from outrider.text.efforts import Effort

LONGEST_SECONDS = 2**63 / 1e9  # of a duration in Go, which stands for "forever"

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\xb5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[+-]?(?:(?P<bare>{_NUMBER})|(?:{_TERM.pattern})+)")
_MOST_DURATION_CHARACTERS = 100
_MOST_TOKENS = 2**31 - 1


def read_keep_alive(value: Any) -> float | None:
    """The seconds in a number or in a duration as Go writes it, such as 1h30m. A negative one is infinite."""
    if value == "":
        return None
    if type(value) in (int, float):
        seconds = value
    elif isinstance(value, str) and len(value) <= _MOST_DURATION_CHARACTERS and (found := _DURATION.fullmatch(value)):
        terms = [(found["bare"], "s")] if found["bare"] else _TERM.findall(value)
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms) * (-1 if value[0] == "-" else 1)
    else:
        raise ValueError(f'{shown(value)} is not a duration. Give seconds, a text such as "1h30m", or -1 for no end.')
    return float(seconds) if 0 <= seconds < LONGEST_SECONDS else math.inf


class ModelFields(Fields):
    """The fields of every request that loads a model."""

    model: str | None = None
    keep_alive: Annotated[float | None, BeforeValidator(read_keep_alive, float | str)] = None


def _as_go_reads(options: Json) -> Json:
    """Go reads every number as a float, so clients may send 40.0 for 40. A negative `top_k` is no filter."""
    counts = {name: options.get(name) for name in ("num_predict", "seed", "top_k")}
    options = options | {name: int(n) for name, n in counts.items() if isinstance(n, float) and n.is_integer()}
    return options | {"top_k": 0} if type(options.get("top_k")) is int and options["top_k"] < 0 else options


class SamplingOptions(SamplingFields):
    """A request's `options`. Those that size or place the model are the server's to choose, and are ignored."""

    respellings: ClassVar = (_as_go_reads, respell_sampling)
    num_predict: int = 0  # no limit, unless it is positive
    stop: Stops | Annotated[str, Field(max_length=1024)] = []


class GenerationFields(ModelFields, TemplateFields):
    """The fields that /api/chat and /api/generate share."""

    refused: ClassVar = {"_debug_render_only": "Use /tokenize and /detokenize."}
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: Effort | bool | None = None
    options: SamplingOptions = SamplingOptions()
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def thinking_kwargs(self, defaults: Json) -> Json:
        implied = {"enable_thinking": self.think} if isinstance(self.think, bool) else effort_kwargs(self.think)
        return self.template_kwargs(defaults, implied)

    def request_for(self, prompt: PromptSource) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        return GenerationRequest([prompt], self._params(), self.stream, wants_tokens=self.logprobs)

    def _params(self) -> SamplingParams:
        options = self.options
        return options.params(
            max_tokens=min(options.num_predict, _MOST_TOKENS) if options.num_predict > 0 else None,
            stop=options.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None,
        )
