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
    """Token ids, with the offsets at which a later prompt is likely to branch off."""

    boundaries: tuple[int, ...]
    turn: Turn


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
        prompt = ChatPrompt(self._controls.encode(text))
        render_history = partial(self._system_rule, partial(render, add_generation_prompt=False))
        prompt.boundaries = find_boundaries(render_history, self._controls, conversation, text, prompt)
        prompt.turn = self._turn(text.rstrip(), toolbox)
        return prompt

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
