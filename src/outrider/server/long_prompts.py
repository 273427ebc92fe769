"""Refuses a huge prompt from a sample of it: megabytes take seconds to render and tokenize."""

from collections.abc import Iterator

from pydantic_core import to_json

from outrider.errors import ContextError
from outrider.text import Conversation, Prompt, PromptBuilder, PromptSource

_LEAST_CHARS, _CHARS_PER_TOKEN = 200_000, 8


def check_sample(prompt: PromptSource | Prompt, prompts: PromptBuilder, max_context: int) -> None:
    """Raises if the prompt's beginning alone overflows the context. The whole is checked later."""
    size = max(_LEAST_CHARS, _CHARS_PER_TOKEN * max_context)
    if isinstance(prompt, Conversation):
        prompt = "\n".join(_texts(prompt))
    if isinstance(prompt, Prompt) or len(prompt) <= size:
        return
    is_text = isinstance(prompt, str)
    count = len(prompts.need_tokenizer().encode(prompt[:size])) if isinstance(prompt, str) else len(prompt)
    if count > max_context:
        raise ContextError(
            f"The prompt has {'over ' * is_text}{count} tokens, and is longer than the context of {max_context}. "
            "Shorten it.",
            count,
            max_context,
        )


def _texts(conversation: Conversation) -> Iterator[str]:
    """The texts that any template keeps, which leaves out the reasoning."""
    if conversation.tools and conversation.tool_choice != "none":
        yield to_json([tool["function"] for tool in conversation.tools]).decode()
    for message in conversation.messages:
        text = message["content"]
        yield message["role"]
        yield (text.rpartition("</think>")[2] if message["role"] == "assistant" else text).strip()
        yield from (str(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
