"""OpenAI's responses: the two kinds of item that a tool call may be."""

import json
import re
from typing import ClassVar

_INPUT_START = '{"input":"'
_INSIDE_STRING = re.compile(r'(?:[^"\\]+|\\.)*')


class FunctionCall:
    """A call in progress, whose item holds its arguments as JSON."""

    kind: ClassVar[str] = "function_call"
    field: ClassVar[str] = "arguments"
    id_prefix: ClassVar[str] = "fc_"

    def __init__(self) -> None:
        self._arguments: list[str] = []

    def extend(self, arguments: str) -> str:
        """Takes more of the arguments, and returns what that adds to the item."""
        self._arguments.append(arguments)
        return arguments

    def end(self, *, has_failed: bool) -> tuple[str, str]:
        """What is yet to be added to the item, and all that it then holds."""
        return "", "".join(self._arguments)


class CustomCall(FunctionCall):
    """A call of a custom tool. The model sees a function of one string, and the item holds that string."""

    kind, field, id_prefix = "custom_tool_call", "input", "ctc_"

    def __init__(self) -> None:
        super().__init__()
        self._head: str | None = ""  # of the arguments, until the string begins
        self._sent: list[str] = []
        self._is_inside = False

    def extend(self, arguments: str) -> str:
        super().extend(arguments)
        if self._head is not None:
            head = self._head + arguments
            self._head = head if len(head) < len(_INPUT_START) else None
            self._is_inside, arguments = head.startswith(_INPUT_START), head[len(_INPUT_START) :]
        if not self._is_inside or not (inside := _INSIDE_STRING.match(arguments)):
            return ""
        self._is_inside = inside.end() == len(arguments)
        self._sent.append(json.loads(f'"{inside[0]}"'))  # no part ends within an escape
        return self._sent[-1]

    def end(self, *, has_failed: bool) -> tuple[str, str]:
        if has_failed:  # half of a text looks like a whole one, and a client might run it
            return "", ""
        arguments = json.loads("".join(self._arguments))
        value = arguments.get("input", next(iter(arguments.values()), ""))  # a model may choose another name
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return "" if any(self._sent) else text, text
