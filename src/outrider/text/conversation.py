"""A conversation as clients send it, and its adaptation to templates that expect something narrower."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from outrider.checks import shown
from outrider.errors import RequestError
from outrider.text.arguments import load_json
from outrider.text.formats import ReplyFormat
from outrider.text.messages import REASONING_FIELDS, check_messages, check_object, check_tools

Messages = list[dict[str, Any]]
Render = Callable[[Messages], str]

_TURN_OPEN, _TURN_CLOSE = "<|im_start|>", "<|im_end|>\n"  # ChatML's


@dataclass(frozen=True)
class Conversation:
    """A chat so far, and the tools for its next turn, in the shapes of OpenAI's chat completions.

    Wherever it came from, it passes `checked` before it is rendered. Then each message has a role, and all is plain
    JSON data but for the sources of images. A content is one string, or a list of parts if it has an image.
    """

    messages: Messages
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False  # the model goes on writing it, in place of a new turn

    @classmethod
    def checked(
        cls,
        messages: object,
        tools: object = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: object = True,
        template_kwargs: object = None,
        continue_final_message: object = False,
    ) -> Self:
        """A conversation of checked copies of these values."""
        is_parallel = _check_flag(parallel_tool_calls, "parallel_tool_calls")
        continues = _check_flag(continue_final_message, "continue_final_message")
        kwargs = None if template_kwargs is None else check_object(template_kwargs, "chat_template_kwargs")
        copies = check_messages(messages)
        if continues and (copies[-1]["role"] != "assistant" or copies[-1].get("tool_calls")):
            raise RequestError("The final message can be continued only if it is the assistant's, and has no calls.")
        return cls(copies, check_tools(tools), tool_choice, is_parallel, kwargs, continues)


def _check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {shown(value)}.")
    return value


def normalise(messages: Messages, reply_format: ReplyFormat) -> Messages:
    """A copy in which a developer is the system, and each call has OpenAI's shape and parsed arguments."""
    copies = [with_reasoning_aliases(message) for message in messages]
    new_ids: dict[str, str] = {}
    num_calls = 0
    for index, message in enumerate(copies):
        message.setdefault("content", "")
        if message["role"] == "developer":
            message["role"] = "system"
        if isinstance(call_id := message.get("tool_call_id"), str):
            message["tool_call_id"] = new_ids.get(call_id, call_id)
        if "tool_calls" in message:
            message["tool_calls"] = list(message["tool_calls"])
        for place, given in enumerate(message.get("tool_calls", ())):
            call = message["tool_calls"][place] = _read_call(given, f"messages[{index}].tool_calls[{place}]")
            if new_id := reply_format.call_id(call["function"]["name"], num_calls):
                new_ids[str(call.get("id"))] = new_id
                call["id"] = new_id
            num_calls += 1
    return copies


def with_reasoning_aliases(message: dict[str, Any]) -> dict[str, Any]:
    """A copy with its reasoning under each name that templates read."""
    reasoning = [message[name] for name in REASONING_FIELDS if name in message]
    return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]} if reasoning else dict(message)


def _read_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments, where = function.get("arguments"), f"{where}.function"
        case {"name": str(name), **rest}:  # as in a result
            arguments = rest.pop("arguments", None)
        case _:
            raise RequestError(f"{where} must have a function with a name.")
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    arguments = {} if arguments is None else check_object(arguments, f"{where}.arguments")
    return {"type": "function", **rest, "function": {"name": name, "arguments": arguments}}  # type: ignore[dict-item]


def _parse_arguments(text: str) -> object:
    """A call's arguments, or a note in their place: an agent cannot mend a call that a model once cut off."""
    with contextlib.suppress(ValueError):
        if isinstance(arguments := load_json(text.strip() or "{}"), dict | None):
            return arguments
    return {"error": f"[Left out, as it is not a JSON object: {text:.80}]"}


def with_empty_query(messages: Messages) -> Messages:
    """The messages with an empty user turn. Qwen3.5's template refuses a chat with none, which OpenAI's API takes."""
    count = _count_leading(messages)
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def find_system_rule(render: Render) -> Callable[[Render, Messages], str]:
    """How to render system messages after the first: some templates refuse them, drop them or move them to the top."""
    probe = [{"role": role, "content": f"Probe {role} 7c1e"} for role in ("user", "assistant", "system")]
    probe.append({"role": "user", "content": "Hi"})
    try:
        text = render(probe)
        if 0 <= text.find(probe[1]["content"]) < text.find(probe[2]["content"]):
            return lambda render, messages: render(messages)
    except RequestError:
        pass
    try:
        is_chatml = f"{_TURN_OPEN}user\nHi{_TURN_CLOSE}" in render(probe[-1:])
    except RequestError:
        is_chatml = False
    return _as_spliced_turns if is_chatml else _as_user_text


def _as_spliced_turns(render: Render, messages: Messages) -> str:
    """Renders late system messages as ChatML turns. As a user's, they would drop the reasoning before them."""
    messages = _join_leading(messages)
    late = [message for message in messages[1:] if message["role"] == "system"]
    if not late:
        return render(messages)
    # A second rendering, with a stand-in for each, shows between which turns they go. No message can hold its text.
    stand_in = {"role": "user", "content": _TURN_CLOSE.strip()}
    marked, waiting = messages[:1], []
    for message in messages[1:]:
        if message["role"] == "system":
            waiting.append(stand_in)
            continue
        if not (message["role"] == marked[-1]["role"] == "tool"):  # a run of results is one turn
            marked, waiting = marked + waiting, []
        marked.append(message)
    turns = render([message for message in marked if message is not stand_in]).split(_TURN_OPEN)
    marked_turns = render(marked + waiting).split(_TURN_OPEN)
    places = [place for place, turn in enumerate(marked_turns) if turn.startswith(f"user\n{stand_in['content'] * 2}")]
    if len(places) != len(late):
        return _as_user_text(render, messages)
    for place, message in zip(places, late, strict=True):
        turns.insert(place, f"system\n{message['content'].strip()}{_TURN_CLOSE}")
    return _TURN_OPEN.join(turns)


def _as_user_text(render: Render, messages: Messages) -> str:
    """Renders late system messages as part of the user's beside them, as templates may insist that roles alternate."""
    first, *others = _join_leading(messages)
    joined, follows_system = [first], False
    for message in others:
        is_system = message["role"] == "system"
        if joined[-1]["role"] == "user" and (is_system or (follows_system and message["role"] == "user")):
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append({**message, "role": "user"} if is_system else message)
        follows_system = is_system
    return render(joined)


def _count_leading(messages: Messages) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _join_leading(messages: Messages) -> Messages:
    count = _count_leading(messages)
    if count < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(m["content"] for m in messages[:count])}, *messages[count:]]
