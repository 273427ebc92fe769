"""What OpenAI's completions and chat completions share in a request."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outrider.server.client import Json
from outrider.server.protocols.fields import MOST_CHOICES, Count, Fields, Respellings, SamplingFields, Stops, Tagged
from outrider.server.protocols.spellings import respell_choices, respell_sampling

# Fields of vLLM and llama.cpp that change the answer.
FOREIGN_FIELDS = {
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "grammar"),
        "Use response_format or regex.",
    ),
    "stop_token_ids": "Use stop.",
    "min_tokens": "Use ignore_eos.",
    "use_beam_search": "",
    **dict.fromkeys(("echo", "prompt_logprobs"), "Use /v1/completions."),
}


class TextFormat(Fields):
    type: Literal["text"]

    def as_schema(self) -> Json | None:
        return None


class ObjectFormat(Fields):
    type: Literal["json_object"]

    def as_schema(self) -> Json:
        return {"type": "object"}


class NamedSchema(Fields):
    definition: Json = Field(alias="schema")


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def as_schema(self) -> Json:
        return self.json_schema.definition


class StreamOptions(Fields):
    include_usage: bool = False
    include_drafts: bool = False  # ours


class ChoicesRequest(SamplingFields):
    """The fields that completions and chat completions share."""

    respellings: ClassVar[Respellings] = (respell_sampling, respell_choices)
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    stop: Stops | Annotated[str, Field(max_length=1024)] = []
    response_format: Tagged[TextFormat | ObjectFormat | SchemaFormat] = TextFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
