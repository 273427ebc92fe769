"""Anthropic's messages: the turns and tools of a request, and the conversation that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.fields import Fields, Items, Name, Tagged, function_call, function_tool
from outrider.server.protocols.images import ImageBlock, as_result_parts, plain_content
from outrider.server.protocols.notes import as_text_part, text_in

_OWN_BLOCKS = ("thinking", "redacted_thinking", "tool_use", "tool_result", "tool_addition", "tool_removal")
_GAP = "\n\n"  # between text blocks


class InputTool(Fields):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False

    def plain(self) -> Json:
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class ToolSearch(Fields):
    """A tool that finds deferred tools. It is not offered, as the model sees every tool that a request defines."""

    type: Literal["tool_search"]


def _typed(tool: Any) -> Any:
    match tool:
        case {"type": str(kind)} if kind.startswith("tool_search_tool_"):  # and then its method and date
            return {"type": "tool_search"}
        case dict() if tool.get("type") is None:
            return tool | {"type": "custom"}
    return tool


AnyTool = Annotated[Tagged[InputTool | ToolSearch], BeforeValidator(_typed)]


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str  # a model may have written none
    input: Json | str = {}  # a client may send back the text of a call that was cut off


def _as_result(content: Any) -> Any:
    return as_result_parts(content, "image")


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | Items[Tagged[TextBlock | ImageBlock]], BeforeValidator(_as_result)] = ""
    is_error: bool = False

    def plain(self, sees_images: bool) -> Json:
        content = plain_content(self.content, _GAP, keeps_images=sees_images)
        if self.is_error:
            content = (
                f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error: "}, *content]
            )
        return {"role": "tool", "content": content, "tool_call_id": self.tool_use_id}


class ToolReference(Fields):
    type: Literal["tool_reference"]
    name: Name


class ToolDefinition(Fields):
    type: Literal["tool_definition"]
    definition: InputTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: Tagged[ToolReference | ToolDefinition]


Block = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock
_ROLES = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user", ToolChangeBlock: "system"}


def _with_notes(turn: Json) -> Json:
    """A turn whose other blocks are text. What a user sent and the model cannot read stays, and so is refused."""
    if not isinstance(blocks := turn.get("content"), list) or not all(isinstance(block, dict) for block in blocks):
        return turn
    has_results = any(block.get("type") == "tool_result" for block in blocks)

    def becomes_text(block: Json) -> bool:
        if block.get("type") in _OWN_BLOCKS:
            return False
        # Claude Code puts a file that a tool has read beside the tool's result.
        is_history = turn.get("role") == "assistant" or (has_results and block.get("type") == "document")
        return is_history or text_in(block) is not None

    return turn | {"content": [as_text_part(block) if becomes_text(block) else block for block in blocks]}


def _with_content(turn: Json) -> Json:
    return {"content": []} | turn if turn.get("role") == "system" and "output_config" in turn else turn


class TurnConfig(Fields):
    effort: str | None = None


class Turn(Fields):
    respellings: ClassVar = (_with_content, _with_notes)
    role: Literal["user", "assistant", "system"]
    content: str | Items[Tagged[Block]]
    clear_at: str = "never"
    output_config: TurnConfig = TurnConfig()

    @property
    def blocks(self) -> list[Block]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content

    @property
    def calls(self) -> list[ToolUseBlock]:
        return [block for block in self.blocks if isinstance(block, ToolUseBlock)]

    def plain(self, index: int, sees_images: bool) -> Iterator[Json]:
        """The turn as OpenAI's messages. Each tool result is a message of its own, before the user's text."""
        blocks = self.blocks
        for block in blocks:
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise RequestError(f"messages[{index}] has a {block.type} block, so its role must be {role}.")
        results = [block.plain(sees_images) for block in blocks if isinstance(block, ToolResultBlock)]
        yield from results
        said = [block for block in blocks if isinstance(block, TextBlock | ImageBlock)]
        turn: Json = {"role": self.role, "content": plain_content(said, _GAP)}
        if reasoning := "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)):
            turn["reasoning_content"] = reasoning
        if calls := [function_call(call.id, call.name, call.input) for call in self.calls]:
            turn["tool_calls"] = calls
        only_configures = self.role == "system" and not any(isinstance(block, TextBlock) for block in blocks)
        if turn["content"] or not (results or only_configures):
            yield turn


def as_messages(turns: list[Turn], sees_images: bool) -> Iterator[Json]:
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user):
            yield from turn.plain(index, sees_images)


def offered_tools(tools: list[InputTool | ToolSearch], turns: list[Turn]) -> list[Json]:
    """The request's tools, after the additions and removals that its turns make."""
    changes = [block for turn in turns for block in turn.blocks if isinstance(block, ToolChangeBlock)]
    added = {change.tool.name: change.tool.definition for change in changes if isinstance(change.tool, ToolDefinition)}
    last_change = {change.tool.name: change.type for change in changes}
    defined = [tool for tool in tools if isinstance(tool, InputTool) and tool.name not in added] + [*added.values()]
    return [tool.plain() for tool in defined if last_change.get(tool.name) != "tool_removal"]


def joined(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else _GAP.join(block.text for block in content)
