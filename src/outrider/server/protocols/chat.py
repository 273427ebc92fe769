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
    Tagged,
    TemplateFields,
    TopCount,
    effort_kwargs,
    function_call,
    function_choice,
    function_tool,
    only_allowed,
)
from outrider.service import GenerationRequest
from outrider.text import Conversation

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Fields):
    type: Literal["text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class CalledFunction(Fields):
    name: Name
    arguments: str | Json = "{}"


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Fields):
    refused: ClassVar = {"function_call": "Use tool_calls.", "audio": ""}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Tagged[TextPart | RefusalPart]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None

    def plain(self, index: int) -> Json:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"messages[{index}].content is required.")
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": self.role, "content": text or ""} | {key: value for key, value in others.items() if value}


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

    refused: ClassVar = {"functions": "Use tools.", "function_call": "Use tool_choice.", "continue_final_message": ""}
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tagged[Tool | AllowedChoice] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: Literal[True] = True

    def conversation(self, messages: list[ChatMessage], defaults: Json) -> Conversation:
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
        plain = [message.plain(index) for index, message in enumerate(messages)]
        return Conversation(plain, tools or None, choice, self.parallel_tool_calls, kwargs)


class ChatRequest(ChatFields, ChoicesRequest):
    """The body of /v1/chat/completions."""

    refused: ClassVar = {
        **ChatFields.refused,
        **FOREIGN_FIELDS,
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ""),
    }
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    modalities: Items[Literal["text"]] = []

    def translate(self, template_defaults: Json) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        params = self.params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=self.response_format.as_schema(),
        )
        wants_tokens = self.logprobs or self.stream_options.include_drafts
        return GenerationRequest(
            [self.conversation(self.messages, template_defaults)], params, self.stream, self.n, wants_tokens
        )
