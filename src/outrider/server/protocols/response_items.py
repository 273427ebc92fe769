"""OpenAI's responses: the items of a request's input, and the messages that they make."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from outrider.server.client import Json
from outrider.server.protocols.chat import RefusalPart
from outrider.server.protocols.fields import Fields, Items, Tagged, function_call
from outrider.server.protocols.images import InputImage, Part, as_result_parts, plain_content
from outrider.server.protocols.notes import as_text_parts, left_out
from outrider.server.protocols.response_tools import Tool, qualified
from outrider.text.efforts import Effort

# What OpenAI's own servers wrote into a history. Their tools' items end in _call or _call_output.
_HOSTED_ITEMS = (
    *("compaction", "compaction_summary", "context_compaction", "program", "program_output", "reasoning_deadline"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)


class ItemText(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Content = str | Items[Tagged[ItemText | RefusalPart]]
AnyContent = Annotated[Content, BeforeValidator(as_text_parts)]
SeenContent = str | Items[Tagged[ItemText | RefusalPart | InputImage]]


def _as_result(content: Any) -> Any:
    return as_result_parts(content, "input_image")


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: SeenContent


class AgentMessageItem(Fields):
    """A message between Codex's agents."""

    type: Literal["agent_message"]
    author: str
    content: AnyContent


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = "{}"


class CustomCallItem(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class CallOutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Annotated[SeenContent, BeforeValidator(_as_result)]


class ToolsItem(Fields):
    """Tools that are added in the course of a conversation."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[Tagged[Tool]]


class ReasoningConfig(Fields):
    effort: Effort | None = None


class ConfigurationItem(Fields):
    refused: ClassVar = {"tools": "Use the request's tools.", "text": "Use the request's text."}
    type: Literal["configuration_update"]
    reasoning: ReasoningConfig = ReasoningConfig()


def _typed(item: Any) -> Any:
    """An item with its type. One that only OpenAI's servers understand becomes a note."""
    match item:
        case {"type": "function_call" | "function_call_output" | "custom_tool_call" | "custom_tool_call_output"}:
            return item
        case {"type": "current_time_reminder", "current_time": str(time)}:
            return {"type": "message", "role": "developer", "content": f"The time is {time}."}
        case {"type": str(kind)} if kind in _HOSTED_ITEMS or kind.endswith(("_call", "_call_output")):
            return {"type": "message", "role": "developer", "content": left_out(kind)}
        case {"type": "message", "role": "assistant"} if "content" in item:
            return item | {"content": as_text_parts(item["content"])}
        case dict() if item.get("type") is None:
            return _typed(item | {"type": "message"})
    return item


_Spoken = MessageItem | AgentMessageItem | ReasoningItem | CallItem | CustomCallItem | CallOutputItem
Item = Annotated[Tagged[_Spoken | ToolsItem | ConfigurationItem], BeforeValidator(_typed)]


def as_messages(items: Iterable[Item], sees_images: bool) -> list[Json]:
    """Items as chat messages. An assistant's reasoning, text and calls are items here, and one turn there."""
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                turn = assistant()
                turn["content"] = "\n\n".join(filter(None, [turn["content"], _text(item.content)]))
            case MessageItem():
                messages.append({"role": item.role, "content": plain_content(item.content)})
            case AgentMessageItem():
                messages.append({"role": "user", "content": f"[From the agent {item.author}]\n{_text(item.content)}"})
            case ReasoningItem():
                if reasoning := _text(item.content) or _text(item.summary):
                    turn = assistant()
                    turn["reasoning_content"] = turn.get("reasoning_content", "") + reasoning
            case CallItem() | CustomCallItem():
                call = function_call(item.call_id, qualified(item.namespace, item.name), item.arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                content = plain_content(item.output, keeps_images=sees_images)
                messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
    return messages


def _text(content: str | Iterable[Part]) -> str:
    return str(plain_content(content, keeps_images=False))
