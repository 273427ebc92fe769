"""OpenAI's responses, with no stored state: the request."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from outrider.server.client import Json
from outrider.server.protocols.chat import Effort, RefusalPart
from outrider.server.protocols.choices import ObjectFormat, TextFormat
from outrider.server.protocols.fields import (
    Count,
    Fields,
    Items,
    Name,
    SamplingFields,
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

_STATELESS = "This server stores nothing: send the whole conversation as input."


class ItemText(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Content = str | Items[Tagged[ItemText | RefusalPart]]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: Name
    namespace: str | None = None
    arguments: str


class CallOutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _typed(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[Tagged[MessageItem | ReasoningItem | CallItem | CallOutputItem], BeforeValidator(_typed)]


class FunctionTool(Fields):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[FunctionTool]


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class FlatSchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "answer"
    definition: Json = Field(alias="schema")

    def as_schema(self) -> Json:
        return self.definition


class TextConfig(Fields):
    format: Tagged[TextFormat | ObjectFormat | FlatSchemaFormat] = TextFormat(type="text")


class ReasoningConfig(Fields):
    effort: Effort | None = None


class ResponseRequest(TemplateFields, SamplingFields):
    """The body of /v1/responses."""

    refused: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
        **dict.fromkeys(("background", "context_management", "moderation"), ""),
    }
    input: Annotated[Items[Item], Field(min_length=1)] | str
    instructions: str | None = None
    tools: Items[Tagged[FunctionTool | Namespace]] = []
    tool_choice: Literal["none", "auto", "required"] | Tagged[FunctionTool | AllowedFunctions] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = []
    top_logprobs: TopCount = 0
    truncation: Literal["disabled"] = "disabled"
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}

    def translate(self, template_defaults: Json) -> GenerationRequest:
        has_logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        params = self.params(
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if has_logprobs else None,
            json_schema=self.text.format.as_schema(),
        )
        tools = [function_tool(name, f.description, f.parameters, f.strict) for name, _, f in self.functions()]
        choice: str | Json
        match self.tool_choice:
            case FunctionTool(name=name):
                choice = function_choice(name)
            case AllowedFunctions(mode=choice, tools=allowed):
                tools = only_allowed(tools, (tool.name for tool in allowed))
            case mode:
                choice = mode
        kwargs = self.template_kwargs(template_defaults, effort_kwargs(self.reasoning.effort))
        conversation = Conversation(self._messages(), tools or None, choice, self.parallel_tool_calls, kwargs)
        return GenerationRequest([conversation], params, self.stream, wants_tokens=has_logprobs)

    def functions(self) -> Iterator[tuple[str, str | None, FunctionTool]]:
        """Each function tool, after the name that the model sees and its namespace."""
        for tool in self.tools:
            namespace, functions = (tool.name, tool.tools) if isinstance(tool, Namespace) else (None, [tool])
            yield from ((_qualified(namespace, function.name), namespace, function) for function in functions)

    def _messages(self) -> list[Json]:
        """The input as chat messages. An assistant's reasoning, text and calls are items here, and one turn there."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case MessageItem(role="assistant"):
                    turn = assistant()
                    turn["content"] = "\n\n".join(filter(None, [turn["content"], _text(item.content)]))
                case MessageItem():
                    messages.append({"role": item.role, "content": _text(item.content)})
                case ReasoningItem():
                    if reasoning := _text(item.content) or _text(item.summary):
                        turn = assistant()
                        turn["reasoning_content"] = turn.get("reasoning_content", "") + reasoning
                case CallItem():
                    call = function_call(item.call_id, _qualified(item.namespace, item.name), item.arguments)
                    assistant().setdefault("tool_calls", []).append(call)
                case CallOutputItem():
                    messages.append({"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id})
        return messages


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _text(content: str | list[ItemText | RefusalPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
