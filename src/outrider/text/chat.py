"""Turns a conversation into a prompt."""

from collections.abc import Callable
from functools import cached_property, partial

from outrider.errors import RequestError
from outrider.text.boundaries import find_boundaries
from outrider.text.chat_template import ChatTemplate
from outrider.text.continuation import continued, render_open
from outrider.text.control_tokens import ControlTokens
from outrider.text.conversation import Conversation, Messages, Render, find_system_rule, normalise, with_empty_query
from outrider.text.efforts import with_nearest_effort
from outrider.text.formats import ReplyFormat, find_format
from outrider.text.prompt import Prompt, ReplySpec
from outrider.text.tools import ToolSet, choose_tools


class ChatRenderer:
    """Renders and tokenizes conversations for one model. Several threads may use it at once."""

    def __init__(self, template: ChatTemplate, controls: ControlTokens) -> None:
        self._template, self._controls = template, controls

    def prompt(self, conversation: Conversation, most_tokens: int | None = None) -> Prompt:
        escape = self._controls.escape
        definitions, kwargs = conversation.tools, with_nearest_effort(conversation.template_kwargs, self._template)
        tool_set = choose_tools(definitions or [], conversation.tool_choice, conversation.parallel_tool_calls)
        shown_tools = None if conversation.tool_choice == "none" else definitions
        messages = normalise(conversation.messages, self._format)
        if tool_set.tools or self._refuses_calls(messages):
            messages, shown_tools = self._format.adapt(messages, shown_tools)
        messages = escape(messages)
        render = partial(self._template.render, tools=escape(shown_tools), template_kwargs=escape(kwargs))
        render_history = partial(self._system_rule, partial(render, add_generation_prompt=False))
        continues = conversation.continue_final_message
        render_prompt = partial(render_open, render_history) if continues else partial(self._system_rule, render)
        try:
            text = render_prompt(messages)
        except RequestError:
            if any(message["role"] == "user" for message in messages):
                raise
            messages = with_empty_query(messages)
            text = render_prompt(messages)
        token_ids = self._controls.encode(text, most_tokens)
        find = partial(find_boundaries, render_history, self._controls, messages, text, token_ids)
        spec = self._reply_spec(text.rstrip(), tool_set)
        return Prompt(token_ids, continued(spec, text, messages[-1]["content"]) if continues else spec, find)

    def _refuses_calls(self, messages: Messages) -> bool:
        """Whether the history has calls that the template cannot render as they are."""
        if not any(message.get("tool_calls") for message in messages):
            return False
        try:
            self._system_rule(self._template.render, messages)
        except RequestError:
            return True
        return False

    def _reply_spec(self, prompt: str, tool_set: ToolSet) -> ReplySpec:
        form = self._format
        is_open, is_closed = prompt.endswith(form.think_open), prompt.endswith(form.think_close)
        think_token = None if is_open or is_closed else self._controls.added.get(form.think_open)
        return ReplySpec(form, tool_set, is_open, think_token)

    @cached_property
    def _format(self) -> ReplyFormat:
        return find_format(self._template)

    @cached_property
    def _system_rule(self) -> Callable[[Render, Messages], str]:
        return find_system_rule(self._template.render)
