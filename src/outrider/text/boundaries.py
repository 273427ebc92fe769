"""Finds where in a chat's prompt a later prompt is likely to branch off, by asking the template."""

from itertools import takewhile

from outrider.errors import RequestError
from outrider.prefixes import common_length
from outrider.text.control_tokens import ControlTokens
from outrider.text.conversation import Messages, Render

_NEW_USER = {"role": "user", "content": "\ue000"}
_NEW_ASSISTANT = {"role": "assistant", "content": "\ue000"}
_HEADER_TOKENS = 8
_LEAST_PREAMBLE_TOKENS = 16


def find_boundaries(
    render: Render, controls: ControlTokens, messages: Messages, text: str, token_ids: list[int]
) -> tuple[int, ...]:
    """Token offsets: the ends of the system prompt and of the last message, and the start of an open tool loop.

    `render` adds no generation prompt. A wrong offset costs a cache hit, and nothing else.
    """

    def shared_with(other: Messages) -> int:
        try:
            offset = common_length(text, render(other))
        except RequestError:
            return 0
        if offset < len(text) / 2:
            end = common_length(token_ids, controls.encode(text[:offset]))
        else:
            end = len(token_ids) - len(controls.encode(text[offset:]))
        # An ordinary token may merge with whatever follows it next time. An added one never does.
        ends = range(min(end, len(token_ids)), max(end - _HEADER_TOKENS, 0), -1)
        return next((place for place in ends if token_ids[place - 1] in added), end - 1)

    added = set(controls.added.values())
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    preamble = shared_with([*system, _NEW_USER])
    places = {preamble} if system or preamble >= _LEAST_PREAMBLE_TOKENS else set()
    # A user's next message may make the template rewrite every turn since the last one.
    places.add(rewritten := shared_with([*messages, _NEW_ASSISTANT, _NEW_USER]))
    if len(token_ids) - rewritten > 2 * _HEADER_TOKENS:
        places.add(shared_with(messages))
    return tuple(sorted(place for place in places if place > 0))
