"""Ollama's /api/chat: the request."""

import itertools
from typing import Any, ClassVar, Literal

from outrider.media import is_data_url
from outrider.server.client import Json
from outrider.server.protocols.chat import CalledFunction, Function
from outrider.server.protocols.fields import Fields, Items, function_call, function_tool
from outrider.server.protocols.notes import left_out
from outrider.server.protocols.ollama.fields import GenerationFields
from outrider.service import GenerationRequest
from outrider.text import Conversation


def with_images(text: str, images: list[str]) -> str | list[Json]:
    """A message's content. Ollama's images are bare base64, and come before the text."""
    urls = [image if is_data_url(image) else f"data:;base64,{image}" for image in images]
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return [*parts, {"type": "text", "text": text}] if parts else text


class NumberedFunction(CalledFunction):
    index: int = 0


class OllamaCall(Fields):
    id: str = ""
    type: str = "function"
    function: NumberedFunction


def _with_lower_role(message: Json) -> Json:
    return message | {"role": role.lower()} if isinstance(role := message.get("role"), str) else message


class OllamaMessage(Fields):
    respellings: ClassVar = (_with_lower_role,)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Items[OllamaCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    @property
    def is_placeholder(self) -> bool:
        """Whether it only holds the place of the answer, as in the history of a chat program."""
        return self.role == "assistant" and not (self.content or self.thinking or self.tool_calls)

    def plain(self, sees_images: bool) -> Json:
        if self.role == "tool" and not sees_images:
            content: str | list[Json] = left_out("image") * len(self.images) + self.content
        else:
            content = with_images(self.content, self.images)
        return {"role": self.role, "content": content} | ({"reasoning_content": self.thinking} if self.thinking else {})


class OllamaTool(Fields):
    type: Literal["function", ""] = "function"
    function: Function

    def plain(self) -> Json:
        name, description, parameters, strict = vars(self.function).values()
        return function_tool(name, description, _as_json_schema(parameters), strict)


class OllamaChatRequest(GenerationFields):
    """The body of /api/chat."""

    messages: Items[OllamaMessage] = []
    tools: Items[OllamaTool] = []

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def translate(self, template_defaults: Json, sees_images: bool) -> GenerationRequest:
        messages = self.messages[:-1] if len(self.messages) > 1 and self.messages[-1].is_placeholder else self.messages
        conversation = Conversation(
            _with_results_paired(messages, sees_images),
            [tool.plain() for tool in self.tools] or None,
            template_kwargs=self.thinking_kwargs(template_defaults),
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        )
        return self.request_for(conversation)


def _with_results_paired(messages: list[OllamaMessage], sees_images: bool) -> list[Json]:
    """Gives each call an id. A result answers the open call that has its id, else its tool's name, else the first."""
    new_ids = (f"call{number:05}" for number in itertools.count())
    open_calls: dict[str, str] = {}  # each one's tool, by id
    turns = [message.plain(sees_images) for message in messages]
    for message, turn in zip(messages, turns, strict=True):
        if message.tool_calls:
            calls = [(call.id or next(new_ids), call.function) for call in message.tool_calls]
            turn["tool_calls"] = [function_call(call_id, called.name, called.arguments) for call_id, called in calls]
            open_calls = {call_id: called.name for call_id, called in calls}
        elif message.role == "tool":
            call_id = message.tool_call_id
            if open_calls and call_id not in open_calls:
                named = (other for other, name in open_calls.items() if name == message.tool_name)
                call_id = next(itertools.chain(named, open_calls))
            found = {"tool_call_id": call_id, "name": open_calls.pop(call_id, message.tool_name)}
            turn |= {key: value for key, value in found.items() if value}
    return turns


def _as_json_schema(schema: Any) -> Any:
    """A tool's schema, less the quirks of Ollama's clients: Go's empty fields, and Python's "integer, string"."""
    if not isinstance(schema, dict):
        return schema
    mended = dict(schema)
    for key in ("type", "properties", "required"):
        if key in mended and mended[key] in (None, ""):
            del mended[key]
    if isinstance(kind := mended.get("type"), str) and ", " in kind:
        mended["type"] = sorted(kind.split(", "))  # the client joins a set, whose order changes from run to run
    if isinstance(properties := mended.get("properties"), dict):
        mended["properties"] = {name: _as_json_schema(each) for name, each in properties.items()}
    return mended
