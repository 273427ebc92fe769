"""OpenAI's chat completions: the request."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.choices import FOREIGN_FIELDS, ChoicesRequest
from outrider.server.protocols.fields import (
    Count,
    Fields,
    Items,
    Name,
    Respellings,
    Tagged,
    TemplateFields,
    TopCount,
    effort_kwargs,
    function_call,
    function_choice,
    function_tool,
    only_allowed,
)
from outrider.server.protocols.images import ImageUrlPart, as_result_parts, plain_content
from outrider.server.protocols.notes import as_text_parts
from outrider.server.protocols.spellings import respell_chat
from outrider.service import GenerationRequest
from outrider.text import Conversation
from outrider.text.efforts import Effort


class TextPart(Fields):
    type: Literal["text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class CalledFunction(Fields):
    name: str  # a model may have written none
    arguments: str | Json = "{}"


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


def _with_notes(message: Json) -> Json:
    role, content = message.get("role"), message.get("content", "")
    if role == "tool":
        return message | {"content": as_result_parts(content, "image_url")}
    return message | {"content": as_text_parts(content)} if role == "assistant" else message


class ChatMessage(Fields):
    refused: ClassVar = {"function_call": "Use tool_calls.", "audio": ""}
    respellings: ClassVar = (_with_notes,)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Tagged[TextPart | RefusalPart | ImageUrlPart]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    prefix: bool = False  # on the final message, the same as continue_final_message

    def plain(self, index: int, sees_images: bool) -> Json:
        if self.content is None:
            raise RequestError(f"messages[{index}].content is required.")
        content = plain_content(self.content, keeps_images=sees_images or self.role != "tool")
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": self.role, "content": content} | {key: value for key, value in others.items() if value}


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(TemplateFields):
    """The fields that decide a chat's prompt, which /tokenize also takes."""

    refused: ClassVar = {"functions": "Use tools.", "function_call": "Use tool_choice."}
    respellings: ClassVar[Respellings] = (respell_chat,)
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tagged[Tool | AllowedChoice] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, messages: list[ChatMessage], defaults: Json, sees_images: bool) -> Conversation:
        tools = [function_tool(**vars(tool.function)) for tool in self.tools]
        choice: str | Json | None
        match self.tool_choice:
            case Tool(function=function):
                choice = function_choice(function.name)
            case AllowedChoice(allowed_tools=allowed):
                tools, choice = only_allowed(tools, (tool.function.name for tool in allowed.tools)), allowed.mode
            case mode:
                choice = mode
        kwargs = self.template_kwargs(defaults, effort_kwargs(self.reasoning_effort))
        plain = [message.plain(index, sees_images) for index, message in enumerate(messages)]
        continues = self.continue_final_message or messages[-1].prefix
        if not self.add_generation_prompt and not continues:
            raise RequestError("add_generation_prompt can be false only with continue_final_message.")
        return Conversation(plain, tools or None, choice, self.parallel_tool_calls, kwargs, continues)


class ChatRequest(ChatFields, ChoicesRequest):
    """The body of /v1/chat/completions."""

    refused: ClassVar = {
        **ChatFields.refused,
        **FOREIGN_FIELDS,
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ""),
    }
    respellings: ClassVar = (*ChatFields.respellings, *ChoicesRequest.respellings)
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    modalities: Items[Literal["text"]] = []

    def translate(self, template_defaults: Json, sees_images: bool = False) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        params = self.params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=self.response_format.as_schema(),
        )
        wants_tokens = self.logprobs or self.stream_options.include_drafts
        conversation = self.conversation(self.messages, template_defaults, sees_images)
        return GenerationRequest([conversation], params, self.stream, self.n, wants_tokens)
