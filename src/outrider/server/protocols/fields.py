"""What the requests of every API share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, model_validator

from outrider.errors import RequestError
from outrider.sampling import SamplingParams
from outrider.server.client import Json
from outrider.server.protocols.ignored import log_ignored
from outrider.server.protocols.spellings import respell_sampling

MOST_CHOICES = 128

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a long list of mistakes would be slow to refuse
Tagged = Annotated[T, Discriminator("type")]
Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Stops = Annotated[Items[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]
Respellings = tuple[Callable[[Json], Json], ...]


class Fields(BaseModel):
    """The base of every object in a request's body.

    Null is the same as absent. An unknown field is ignored and logged; one in `refused` is an error if it asks for
    anything.
    """

    model_config = ConfigDict(strict=True, extra="ignore")
    refused: ClassVar[Mapping[str, str]] = {}  # what to do instead
    respellings: ClassVar[Respellings] = ()  # rewrites of the object, before it is checked

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, advice in cls.refused.items():
            if data.get(name) not in (None, False, "", []):
                raise ValueError(f"{name} is not supported. {advice}".strip())
        data = {name: value for name, value in data.items() if value is not None}
        for respell in cls.respellings:
            data = respell(data)
        if ignored := data.keys() - _known_names(cls):
            log_ignored(ignored, data.get("type") if "type" in cls.model_fields else None)
        return data


@functools.cache
def _known_names(model: type[Fields]) -> frozenset[str]:
    return frozenset([*(field.alias or name for name, field in model.model_fields.items()), *model.refused])


class TemplateFields(Fields):
    """The fields of every route that renders a conversation."""

    model: str | None = None
    chat_template_kwargs: Json = {}

    def template_kwargs(self, defaults: Json, implied: Json) -> Json:
        return defaults | implied | self.chat_template_kwargs


class SamplingFields(Fields):
    """The fields of `SamplingParams` that every route takes under their own names. That class checks their ranges."""

    respellings: ClassVar[Respellings] = (respell_sampling,)
    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True, max_length=1024)] | None = None
    json_schema: Json | None = None
    regex: str | None = None
    max_reasoning_tokens: int | None = None
    cache_salt: str | None = None

    def params(self, *, stop: str | Iterable[str] = (), **translated: Any) -> SamplingParams:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields.keys() - {"model", "stream"}}
        values["top_k"] = 0 if self.top_k == -1 else self.top_k  # vLLM's "off"
        values["stop"] = [string for string in ([stop] if isinstance(stop, str) else stop) if string]
        if self.json_schema is not None and translated.get("json_schema") is not None:
            raise RequestError("json_schema and the API's own output format are both given. Give one.")
        return SamplingParams(**{k: v for given in (values, translated) for k, v in given.items() if v is not None})


def effort_kwargs(effort: str | None) -> Json:
    """The template variables for a reasoning effort. Most templates know only on and off."""
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, "reasoning_effort": effort}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool in OpenAI's shape. Its keys have one order whichever API it came by, as the template prints them."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class Grammar(Fields):
    syntax: Literal["lark", "regex"]
    definition: str


def custom_tool(name: str, description: str | None, grammar: Grammar | None) -> Json:
    """A tool whose input is one text, as a function of one string, which every template and call format can write."""
    text: Json = {"type": "string"}
    if grammar:
        text["x-grammar"] = {"syntax": grammar.syntax, "definition": grammar.definition}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return function_tool(name, description, parameters, strict=grammar is not None)


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_call(call_id: str | None, name: str, arguments: str | Json) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id, **call}


def only_allowed(tools: list[Json], names: Iterable[str]) -> list[Json]:
    allowed = set(names)
    if unknown := allowed - {tool["function"]["name"] for tool in tools}:
        raise RequestError(f"tool_choice allows {min(unknown)!r:.80}, which is not in tools.")
    return [tool for tool in tools if tool["function"]["name"] in allowed]
