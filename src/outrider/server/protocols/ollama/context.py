"""The `context` of /api/generate: a list of integers that a client sends back, to go on with a conversation.

Ollama's holds token ids. Ours holds the messages, so that the next prompt comes from the chat template as a whole.
"""

from contextlib import suppress
from typing import Literal

from pydantic import TypeAdapter
from pydantic_core import to_json

from outrider.errors import RequestError

Turns = list[tuple[Literal["system", "user", "assistant"], str]]

_VERSION_1 = 0x4F55_0001  # no token has this id, and it fits a client's 32 bits
_BYTES = 3  # in each number after it, so that they are about as many as the tokens
_TURNS = TypeAdapter(Turns)


def write_context(turns: Turns) -> list[int]:
    data = to_json(turns)
    data += b" " * (-len(data) % _BYTES)
    return [_VERSION_1, *(int.from_bytes(data[start : start + _BYTES]) for start in range(0, len(data), _BYTES))]


def read_context(numbers: list[int]) -> Turns:
    if not numbers:
        return []
    if numbers[0] == _VERSION_1:
        with suppress(OverflowError, ValueError):
            return _TURNS.validate_json(b"".join(number.to_bytes(_BYTES) for number in numbers[1:]))
    raise RequestError("context must be all that an earlier answer of Outrider gave, unchanged. Or use /api/chat.")
