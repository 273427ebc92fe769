"""Reads the prompts of `outrider train-head`: lines of text, or the format of `outrider batch`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from outrider.cli.reading import check_text, open_input, read_lines
from outrider.cli.request_lines import read_fields, take_prompt
from outrider.errors import OutriderError, RequestError
from outrider.loading import MemoryPlan
from outrider.text import Conversation, Prompt, PromptBuilder, PromptSource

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
    prompts: PromptBuilder,
    plan: MemoryPlan,
    template_kwargs: Mapping[str, Any] | None,
) -> list[Prompt]:
    """A prompt for each line. The first line decides the format. A request's sampling fields are ignored."""
    is_batch = _OBJECT.match(lines[0][1])
    encoded = []
    for number, line in lines:
        try:
            if is_batch:
                prompt = prompts.build(_unanswered(take_prompt(read_fields(line), template_kwargs)))
            else:
                prompt = prompts.build(_read_text(line, prompts, template_kwargs))
            if prompt.images:
                raise RequestError("It has an image, but a head is trained on text alone.")
            length, context = len(prompt.token_ids), plan.capacity.max_context
            if length + _LEAST_REPLY_TOKENS > context:
                raise RequestError(f"Its {length:,} tokens leave no room for a reply in a context of {context:,}.")
        except OutriderError as error:
            raise RequestError(f"Line {number} of {path}: {error}") from None
        encoded.append(prompt)
    return encoded


def _unanswered(source: PromptSource) -> PromptSource:
    """A saved chat ends with an answer, which the model writes anew. In use, it never follows one with another."""
    if not isinstance(source, Conversation) or source.continue_final_message:
        return source
    messages = list(source.messages)
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    return replace(source, messages=messages)


def _read_text(line: str, prompts: PromptBuilder, template_kwargs: Mapping[str, Any] | None) -> PromptSource:
    text = check_text(line, "The line").strip()
    if not prompts.template:
        return text
    return Conversation.checked([{"role": "user", "content": text}], template_kwargs=template_kwargs)
