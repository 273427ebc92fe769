"""Reads the prompts of `outrider train-head`: lines of text, or the format of `outrider batch`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.cli.reading import check_text, open_input, read_lines
from outrider.cli.request_lines import read_fields, take_prompt
from outrider.errors import OutriderError, RequestError
from outrider.loading import MemoryPlan
from outrider.service.prompts import Prompts

_OBJECT = re.compile(r'\s*\{\s*(["}]|$)')
_ARRAY = re.compile(r'\s*\[\s*(["{]|$)')
_LEAST_REPLY_TOKENS = 8


def read_prompt_lines(path: str) -> list[tuple[int, str]]:
    with open_input(path) as file:
        lines = list(filter(None, read_lines(file)))
    if not lines:
        raise RequestError(f"The prompt file {path} is empty. Without --prompts, the model invents its own.")
    if _ARRAY.match(lines[0][1]):
        raise RequestError(f"{path} looks like a JSON array. Put one prompt on each line, as text or as a JSON object.")
    return lines


def encode_prompts(
    path: str,
    lines: Sequence[tuple[int, str]],
    prompts: Prompts,
    plan: MemoryPlan,
    template_kwargs: Mapping[str, Any] | None,
) -> list[list[int]]:
    """The first line decides the format. A request's sampling fields are ignored."""
    is_batch = _OBJECT.match(lines[0][1])
    encoded = []
    for number, line in lines:
        try:
            prompt = take_prompt(
                prompts, read_fields(line) if is_batch else _as_request(line, prompts), template_kwargs
            )
            if len(prompt) + _LEAST_REPLY_TOKENS > (context := plan.capacity.max_context):
                raise RequestError(f"Its {len(prompt):,} tokens leave no room for a reply in a context of {context:,}.")
        except OutriderError as error:
            raise RequestError(f"Line {number} of {path}: {error}") from None
        encoded.append(prompt)
    return encoded


def _as_request(line: str, prompts: Prompts) -> dict[str, Any]:
    text = check_text(line, "The line").strip()
    return {"messages": [{"role": "user", "content": text}]} if prompts.template else {"prompt": text}
