"""A request as a line of JSON, for `outrider batch` and `outrider train-head`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

from outrider.checks import check_names
from outrider.cli.reading import check_text, parse_json
from outrider.errors import RequestError
from outrider.sampling import SamplingParams
from outrider.text import Conversation, PromptSource

ID_FIELDS = ("id", "custom_id")
_CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "continue_final_message")
_PROMPT_FIELDS = ("prompt", "messages", *_CHAT_FIELDS)
_ONE_PER_LINE = 'Each line must be one JSON object, such as {"prompt": "Hello"}.'


def take_prompt(fields: dict[str, Any], template_kwargs: Mapping[str, Any] | None) -> PromptSource:
    """Takes the prompt out of a line's fields, which leaves the sampling fields."""
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    chat = {name: fields.pop(name) for name in _CHAT_FIELDS if name in fields}
    if (prompt is None) == (messages is None):
        raise RequestError('A request needs either "prompt" or "messages", and not both.')
    if messages is None:
        if chat:
            raise RequestError(f'"{next(iter(chat))}" goes with "messages", not with "prompt".')
        return cast("PromptSource", prompt)  # the service checks it
    own_kwargs = chat.pop("chat_template_kwargs", None)
    if template_kwargs and isinstance(own_kwargs, dict | None):
        own_kwargs = {**template_kwargs, **(own_kwargs or {})}
    return Conversation.checked(messages, template_kwargs=own_kwargs, **chat)


def read_fields(line: str) -> dict[str, Any]:
    return check_fields(read_object(line))


def read_object(line: str) -> dict[str, Any]:
    text = check_text(line, "The line")
    try:
        request = parse_json(text)
    except RequestError as error:
        raise RequestError(f"{error} {_ONE_PER_LINE}") from None
    if not isinstance(request, dict):
        raise RequestError(_ONE_PER_LINE)
    return request


def check_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    """A line's fields, without its ids. One that is null counts as absent."""
    sampling_fields = (field.name for field in dataclasses.fields(SamplingParams))
    check_names("field", request, [*_PROMPT_FIELDS, *sampling_fields, *ID_FIELDS])
    return {name: value for name, value in request.items() if value is not None and name not in ID_FIELDS}
