"""Turns a conversation into a prompt."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from outrider.errors import RequestError
from outrider.text.alternation import alternating
from outrider.text.boundaries import find_boundaries
from outrider.text.chat_template import ChatTemplate
from outrider.text.continuation import continued, render_open
from outrider.text.control_tokens import ControlTokens
from outrider.text.conversation import Conversation, Messages, Render, find_system_rule, normalise, with_empty_query
from outrider.text.efforts import with_nearest_effort
from outrider.text.formats import ReplyFormat, find_format
from outrider.text.images import ImageSyntax, ImageWriter, images_in, with_marks
from outrider.text.prompt import Prompt, ReplySpec
from outrider.text.tools import ToolSet, choose_tools


class ChatRenderer:
    """Renders and tokenizes conversations for one model. Several threads may use it at once."""

    def __init__(self, template: ChatTemplate, controls: ControlTokens) -> None:
        self._template, self._controls = template, controls

    def prompt(
        self, conversation: Conversation, most_tokens: int | None = None, syntax: ImageSyntax | None = None
    ) -> Prompt:
        """The prompt of a checked conversation. One with images needs their `syntax`."""
        messages, images = with_marks(conversation.messages)
        escape = self._controls.escape
        definitions = conversation.tools
        kwargs = with_nearest_effort(conversation.template_kwargs, self._template, self._format)
        tool_set = choose_tools(definitions or [], conversation.tool_choice, conversation.parallel_tool_calls)
        # What the format adds after the escape is markup, and keeps its tokens.
        shown_tools = None if conversation.tool_choice == "none" else escape(definitions)
        messages = self._format.adapt_history(escape(normalise(messages, self._format)))
        if tool_set.tools or self._refuses_calls(messages):
            messages, shown_tools = self._format.adapt(messages, shown_tools)
        writer = ImageWriter(self._template, syntax, images) if syntax and images else None
        render = partial(self._render, writer, tools=shown_tools, template_kwargs=escape(kwargs))
        render_history = partial(render, add_generation_prompt=False)
        continues = conversation.continue_final_message
        render_prompt = partial(render_open, render_history) if continues else render
        messages, text = _render_or_mend(render_prompt, messages)
        shown_images = images_in(text, images)
        if writer:
            text, render_history = writer.expand(text), partial(writer.render_expanded, render_history)
        token_ids = self._controls.encode(text, most_tokens)
        find = partial(find_boundaries, render_history, self._controls, messages, text, token_ids)
        spec = self._reply_spec(text.rstrip(), tool_set)
        if continues:
            spec = continued(spec, text, messages[-1]["content"])
        return Prompt(token_ids, spec, find, shown_images)

    def _render(self, writer: ImageWriter | None, messages: Messages, **how: Any) -> str:
        render = partial(self._template.render, **how)
        return self._system_rule(partial(writer.render, render) if writer else render, messages)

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
        form, added = self._format, self._controls.added
        is_open, is_closed = prompt.endswith(form.think_open), form.begins_answer(prompt)
        think_token = None if is_open or is_closed or form.spells_think_open else added.get(form.think_open)
        tag_tokens = {tag: added[tag] for tag in (*form.token_tags, *form.end_tags) if tag in added}
        return ReplySpec(form, tool_set, is_open, think_token, is_closed, tag_tokens)

    @cached_property
    def _format(self) -> ReplyFormat:
        return find_format(self._template)

    @cached_property
    def _system_rule(self) -> Callable[[Render, Messages], str]:
        return find_system_rule(self._template.render)


def _render_or_mend(render: Render, messages: Messages) -> tuple[Messages, str]:
    """The messages and their text. If the template refuses them, it gets a user's turn, or roles that alternate."""
    try:
        return messages, render(messages)
    except RequestError:
        has_user = any(message["role"] == "user" for message in messages)
        mended = alternating(messages) if has_user else with_empty_query(messages)
        if mended == messages:
            raise
    return mended, render(mended)
