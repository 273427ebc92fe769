"""Renders a conversation as the prompt that a model was trained on."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from jinja2 import Template, TemplateSyntaxError

from outrider.checkpoints import Checkpoint
from outrider.errors import CheckpointError, RequestError
from outrider.text.sandbox import compile_template, render_template
from outrider.text.tokenizer_config import TokenizerConfig

_MAX_STEPS = 20_000_000  # room for a template that is quadratic in thousands of messages
_PROBE_STEPS, _PROBE_TEXT = 50_000, "Probe 7c1e"


class ChatTemplate:
    """A checkpoint's templates, rendered as transformers renders them. Several threads may render at once.

    A broken template fails only in `render`, so that raw prompts still work.
    """

    def __init__(
        self, sources: Mapping[str, str], special_tokens: Mapping[str, str], *, load_fault: str | None = None
    ) -> None:
        self.sources = sources  # by name: "default", "tool_use" and so on
        self._special_tokens = special_tokens
        self._load_fault = load_fault
        self._compiled: dict[str, Template] = {}

    @classmethod
    def load(cls, checkpoint: Checkpoint, source: str | None = None) -> Self | None:
        """A checkpoint's templates, or None if it has none, as with base models. A `source` replaces them."""
        try:
            config = TokenizerConfig.load(checkpoint)
            sources = _find_sources(checkpoint, config.settings) if source is None else {"default": source}
        except CheckpointError as error:
            return cls({}, {}, load_fault=str(error))
        special_tokens = {role: token.content for role, token in config.named_tokens.items()}
        return cls(sources, special_tokens) if sources else None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        max_steps: int = _MAX_STEPS,
    ) -> str:
        """The prompt, with its special tokens as text. Every failure is a RequestError.

        The arguments must be plain JSON data: the sandbox cannot tell which methods of other objects are safe.
        """
        if self._needs_parts:
            messages = [_with_parts(message) for message in messages]
        request = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return self._render(request, template_kwargs or {}, max_steps)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template reads a content only as a list of parts, as some for vision models do."""

        def shows(message: Mapping[str, Any]) -> bool:
            request = {"messages": [message], "tools": None, "add_generation_prompt": True}
            with contextlib.suppress(RequestError):
                return _PROBE_TEXT in self._render(request, {}, _PROBE_STEPS)
            return False

        probe = {"role": "user", "content": _PROBE_TEXT}
        return not shows(probe) and shows(_with_parts(probe))

    def _render(self, request: Mapping[str, Any], extra: Mapping[str, Any], max_steps: int) -> str:
        if clashes := sorted(extra.keys() & request.keys()):
            raise RequestError(f"chat_template_kwargs may not set {', '.join(clashes)}.")
        variables = {"documents": None, **self._special_tokens, **extra, **request}
        name = self._choose(has_tools=request["tools"] is not None)
        try:
            if name not in self._compiled:
                self._compiled[name] = compile_template(self.sources[name])
            return render_template(self._compiled[name], variables, max_steps)
        except TemplateSyntaxError as error:
            raise RequestError(
                f"The model's chat template is broken at line {error.lineno}: {error.message} (raw prompts still work)."
            ) from None
        except Exception as error:  # a template is a program, and can raise anything
            detail = " ".join(str(error).split()) or type(error).__name__
            raise RequestError(f"The model's chat template cannot render this conversation: {detail}") from None

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self.sources.values())

    def _choose(self, *, has_tools: bool) -> str:
        if self._load_fault is not None:
            raise RequestError(f"The model's chat template cannot be loaded. {self._load_fault}")
        if has_tools and "tool_use" in self.sources:
            return "tool_use"
        if "default" not in self.sources:
            raise RequestError(f"The model has no default chat template, only: {', '.join(sorted(self.sources))}.")
        return "default"


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _find_sources(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name. Their own files win over tokenizer_config.json, and that over chat_template.json."""
    filenames = {"default": "chat_template.jinja"}
    for path in (checkpoint.folder / "additional_chat_templates").glob("*.jinja"):
        filenames[path.stem] = f"{path.parent.name}/{path.name}"
    sources = {name: text for name, filename in filenames.items() if (text := checkpoint.read_text(filename))}
    if sources:
        return sources
    if settings.get("chat_template"):
        return _parse_field(settings["chat_template"], "tokenizer_config.json")
    field = (checkpoint.read_json("chat_template.json") or {}).get("chat_template")
    if field:
        return _parse_field(field, "chat_template.json")
    if fallback := checkpoint.text_defaults.chat_template:
        return {"default": fallback.read_text(encoding="utf-8")}
    return {}


def _parse_field(field: object, filename: str) -> dict[str, str]:
    if isinstance(field, str):
        return {"default": field}
    if isinstance(field, list) and all(isinstance(entry, dict) for entry in field):
        field = {str(entry.get("name")): entry.get("template") for entry in field}
    if isinstance(field, dict) and all(isinstance(source, str) for source in field.values()):
        return field
    raise CheckpointError(f"chat_template in {filename} must be a string, or a list of names and templates.")
