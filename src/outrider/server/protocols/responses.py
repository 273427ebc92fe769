"""OpenAI's responses, with no stored state: the request."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outrider.server.client import Json
from outrider.server.protocols.choices import ObjectFormat, TextFormat
from outrider.server.protocols.fields import (
    Count,
    Fields,
    Items,
    SamplingFields,
    Tagged,
    TemplateFields,
    TopCount,
    effort_kwargs,
    function_choice,
    only_allowed,
)
from outrider.server.protocols.response_items import (
    ConfigurationItem,
    Item,
    MessageItem,
    ReasoningConfig,
    ToolsItem,
    as_messages,
)
from outrider.server.protocols.response_tools import AllowedTools, NamedTool, Tool, ToolName, named
from outrider.service import GenerationRequest
from outrider.text import Conversation

_STATELESS = "This server stores nothing: send the whole conversation as input."


class FlatSchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "answer"
    definition: Json = Field(alias="schema")

    def as_schema(self) -> Json:
        return self.definition


class TextConfig(Fields):
    format: Tagged[TextFormat | ObjectFormat | FlatSchemaFormat] = TextFormat(type="text")


class ResponseRequest(TemplateFields, SamplingFields):
    """The body of /v1/responses."""

    refused: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
        **dict.fromkeys(("background", "context_management", "moderation"), ""),
    }
    input: Annotated[Items[Item], Field(min_length=1)] | str
    instructions: str | None = None
    tools: Items[Tagged[Tool]] = []
    tool_choice: Literal["none", "auto", "required"] | Tagged[ToolName | AllowedTools] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[str] = []
    top_logprobs: TopCount = 0
    truncation: Literal["disabled", "auto"] = "disabled"  # either way, a prompt that is too long is refused
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}
    continue_final_message: bool = False

    def translate(self, template_defaults: Json, sees_images: bool = False) -> GenerationRequest:
        has_logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        params = self.params(
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if has_logprobs else None,
            json_schema=self.text.format.as_schema(),
        )
        conversation = self._conversation(template_defaults, sees_images)
        return GenerationRequest([conversation], params, self.stream, wants_tokens=has_logprobs)

    def functions(self) -> Iterator[NamedTool]:
        """Each function or custom tool, after the name that the model sees and its namespace.

        One that the input adds replaces an earlier one of its name.
        """
        added = {t[0]: t for item in self._items() if isinstance(item, ToolsItem) for t in named(item.tools)}
        yield from (tool for tool in named(self.tools) if tool[0] not in added)
        yield from added.values()

    def _conversation(self, template_defaults: Json, sees_images: bool) -> Conversation:
        functions = list(self.functions())
        tools = [tool.plain(name) for name, _, tool in functions]
        choice: str | Json
        match self.tool_choice:
            case ToolName() as name:
                choice = function_choice(name.among(functions))
            case AllowedTools(mode=choice, tools=allowed):
                tools = only_allowed(tools, (name.among(functions) for name in allowed))
            case mode:
                choice = mode
        efforts = [item.reasoning.effort for item in self._items() if isinstance(item, ConfigurationItem)]
        effort = next(filter(None, reversed(efforts)), self.reasoning.effort)
        kwargs = self.template_kwargs(template_defaults, effort_kwargs(effort))
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = system + as_messages(self._items(), sees_images)
        return Conversation(
            messages, tools or None, choice, self.parallel_tool_calls, kwargs, self.continue_final_message
        )

    def _items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
