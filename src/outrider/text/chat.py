"""From a chat request to its prompt, and to what is known of the reply before it begins."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from outrider.errors import RequestError
from outrider.text.boundaries import find_boundaries
from outrider.text.chat_template import ChatTemplate
from outrider.text.control_tokens import ControlTokens
from outrider.text.conversation import Messages, Render, find_system_rule, read_conversation, with_empty_query
from outrider.text.formats import ReplyFormat, find_format
from outrider.text.messages import check_object, check_tools
from outrider.text.reply import Turn
from outrider.text.tools import Toolbox, choose_tools


class ChatPrompt(list[int]):
    """Token ids, with what they say about the reply."""

    def __init__(self, token_ids: list[int], turn: Turn, find: Callable[[list[int]], tuple[int, ...]]) -> None:
        super().__init__(token_ids)
        self.turn, self._find = turn, find

    @cached_property
    def boundaries(self) -> tuple[int, ...]:
        """The offsets at which a later prompt is likely to branch off. Finding them takes up to three renderings."""
        return self._find(self)


class Chat:
    """One model's. Several threads may use it at once."""

    def __init__(self, template: ChatTemplate, controls: ControlTokens) -> None:
        self._template, self._controls = template, controls

    def prompt(
        self,
        messages: object,
        tools: object,
        tool_choice: object,
        parallel_tool_calls: object,
        template_kwargs: Mapping[str, Any] | None,
    ) -> ChatPrompt:
        defuse = self._controls.defuse
        conversation = defuse(read_conversation(messages, self._format))
        definitions = check_tools(tools)
        toolbox = choose_tools(definitions or [], tool_choice, parallel_tool_calls)
        kwargs = None if template_kwargs is None else check_object(template_kwargs, "chat_template_kwargs")
        shown_tools = None if tool_choice == "none" else definitions
        render = partial(self._template.render, tools=defuse(shown_tools), template_kwargs=defuse(kwargs))
        try:
            text = self._system_rule(render, conversation)
        except RequestError:
            if any(message["role"] == "user" for message in conversation):
                raise
            conversation = with_empty_query(conversation)
            text = self._system_rule(render, conversation)
        if toolbox.tools and not self._format.call_open:
            raise RequestError(
                "This model cannot call tools: its chat template writes no call in a format that Outrider reads "
                '(Qwen\'s XML, Hermes or Kimi). Leave out tools, or set tool_choice to "none".'
            )
        render_history = partial(self._system_rule, partial(render, add_generation_prompt=False))
        find = partial(find_boundaries, render_history, self._controls, conversation, text)
        return ChatPrompt(self._controls.encode(text), self._turn(text.rstrip(), toolbox), find)

    def _turn(self, prompt: str, toolbox: Toolbox) -> Turn:
        form = self._format
        is_open, is_closed = prompt.endswith(form.think_open), prompt.endswith(form.think_close)
        think_token = None if is_open or is_closed else self._controls.added.get(form.think_open)
        return Turn(form, toolbox, is_open, think_token)

    @cached_property
    def _format(self) -> ReplyFormat:
        return find_format(self._template)

    @cached_property
    def _system_rule(self) -> Callable[[Render, Messages], str]:
        return find_system_rule(self._template.render)
