"""Turns what a model cannot read into a short note, where it is history that an agent cannot mend."""

from typing import Any

from outrider.server.client import Json

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")  # of all the APIs


def left_out(kind: str) -> str:
    return f"[Left out, as this model cannot read it: {kind:.64}]"


def as_text_parts(content: Any) -> Any:
    """The content of a tool's result or an assistant's turn, in which every part that has a type is text."""
    return [as_text_part(part) for part in content] if isinstance(content, list) else content


def as_text_part(part: Any) -> Any:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind in _TEXT_TYPES:
            return part | {"type": "text"}
        case {"type": str(kind)}:
            readable = text_in(part)
            return {"type": "text", "text": left_out(kind) if readable is None else readable}
    return part


def text_in(part: Json) -> str | None:
    """What a model can read of a block that is not plain text, if anything."""
    match part:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"[The tool {name} can now be called.]"
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": "document", "source": {"type": "text", "data": str(text)} | {"content": str(text)}}:
            return _joined([part.get("title"), text])
        case {"type": "document", "source": {"content": [*parts]}} | {"type": "search_result", "content": [*parts]}:
            texts = [part.get("text") for part in as_text_parts(parts) if isinstance(part, dict)]
            return _joined([part.get("title"), part.get("source"), *texts])
    return None


def _joined(texts: list[Any]) -> str:
    return "\n".join(text for text in texts if isinstance(text, str))
