"""Anthropic's messages: the request."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.fields import (
    Count,
    Fields,
    Items,
    Name,
    SamplingFields,
    Stops,
    TemplateFields,
    function_choice,
)
from outrider.server.protocols.message_turns import AnyTool, TextBlock, Turn, as_messages, joined, offered_tools
from outrider.service import GenerationRequest
from outrider.text import Conversation

# Claude Code opens its system prompt with this line, which changes each time and would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise RequestError("tool_choice.name is required.")
        return function_choice(self.name)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last is off, too
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str = "summarized"  # anything but "omitted" shows all of it


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(TemplateFields):
    """The body of /v1/messages/count_tokens: the fields that decide the prompt."""

    refused: ClassVar = {"container": "", "mcp_servers": ""}
    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[TextBlock] = ""
    tools: Items[AnyTool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def conversation(self, template_defaults: Json, sees_images: bool) -> Conversation:
        system = _BILLING_LINE.sub("", joined(self.system))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += as_messages(self.messages, sees_images)
        tools = offered_tools(self.tools, self.messages)
        implied: Json = {"enable_thinking": self.thinking.type in ("enabled", "adaptive")}
        efforts = [self.output_config.effort, *(turn.output_config.effort for turn in self.messages)]
        if effort := next(filter(None, reversed(efforts)), None):
            implied["reasoning_effort"] = effort
        kwargs, choice = self.template_kwargs(template_defaults, implied), self.tool_choice
        is_parallel, final = not choice.disable_parallel_tool_use, self.messages[-1]
        continues = final.role == "assistant" and not final.calls
        return Conversation(messages, tools or None, choice.plain(), is_parallel, kwargs, continues)


class Thread(Fields):
    refused: ClassVar = {"previous_message_id": "This server stores nothing: send the whole conversation."}


class MessageRequest(CountRequest, SamplingFields):
    """The body of /v1/messages."""

    max_tokens: Count
    stop_sequences: Stops = []
    output_format: OutputFormat | None = None  # the older place of output_config.format
    thread: Thread | None = None

    def translate(self, template_defaults: Json, sees_images: bool = False) -> GenerationRequest:
        if self.messages[-1].calls:
            raise RequestError("messages ends with a tool_use block. Add a user turn with its tool_result.")
        output = self.output_config.format or self.output_format
        params = self.params(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=output.definition if output else None,
            max_reasoning_tokens=self.thinking.budget_tokens,
        )
        return GenerationRequest([self.conversation(template_defaults, sees_images)], params, self.stream)
