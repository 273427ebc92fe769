"""Anthropic's messages: the request."""

import re
from collections.abc import Iterator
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
    Tagged,
    TemplateFields,
    function_call,
    function_choice,
    function_tool,
)
from outrider.service import GenerationRequest
from outrider.text import Conversation

# Claude Code opens its system prompt with this line, which changes each time and would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: Json


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextBlock] = ""
    is_error: bool = False

    def plain(self) -> Json:
        text = _joined(self.content)
        return {
            "role": "tool",
            "content": f"Error: {text}" if self.is_error else text,
            "tool_call_id": self.tool_use_id,
        }


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Tagged[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]]

    def plain(self, index: int) -> Iterator[Json]:
        """The turn as OpenAI's messages. Each tool result is a message of its own, before the user's text."""
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for block in blocks:
            role = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if role != self.role and not isinstance(block, TextBlock):
                raise RequestError(f"messages[{index}] has a {block.type} block, so its role must be {role}.")
        results = [block.plain() for block in blocks if isinstance(block, ToolResultBlock)]
        yield from results
        turn: Json = {"role": self.role, "content": _joined([b for b in blocks if isinstance(b, TextBlock)])}
        if reasoning := "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)):
            turn["reasoning_content"] = reasoning
        if calls := [function_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]:
            turn["tool_calls"] = calls
        if turn["content"] or not results:
            yield turn


class InputTool(Fields):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False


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
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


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
    tools: Items[InputTool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def conversation(self, template_defaults: Json) -> Conversation:
        system = _BILLING_LINE.sub("", _joined(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for index, turn in enumerate(self.messages) for message in turn.plain(index)]
        tools = [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        implied: Json = {"enable_thinking": self.thinking.type != "disabled"}
        if self.output_config.effort:
            implied["reasoning_effort"] = self.output_config.effort
        kwargs, choice = self.template_kwargs(template_defaults, implied), self.tool_choice
        return Conversation(messages, tools or None, choice.plain(), not choice.disable_parallel_tool_use, kwargs)


class MessageRequest(CountRequest, SamplingFields):
    """The body of /v1/messages."""

    max_tokens: Count
    stop_sequences: Stops = []
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def translate(self, template_defaults: Json) -> GenerationRequest:
        if self.messages[-1].role == "assistant":
            raise RequestError("messages ends with an assistant turn, and prefilling one is not supported.")
        output = self.output_config.format or self.output_format
        params = self.params(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=output.definition if output else None,
            max_reasoning_tokens=self.thinking.budget_tokens,
        )
        return GenerationRequest([self.conversation(template_defaults)], params, self.stream)


def _joined(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n\n".join(block.text for block in content)
