"""A prompt as the model reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from outrider.media import Image
from outrider.text.formats import ReplyFormat
from outrider.text.tools import ToolSet


@dataclass(frozen=True)
class ReplySpec:
    """What is known of a chat's reply before it begins."""

    format: ReplyFormat
    tool_set: ToolSet
    is_reasoning: bool  # the prompt has opened the think block
    think_token: int | None  # if not, the token with which the reply may open it
    is_begun: bool = False  # the prompt has closed the think block, or holds the start of the answer
    tag_tokens: Mapping[str, int] = field(default_factory=dict)  # the format's tags that count only as these tokens


@dataclass(frozen=True)
class Prompt:
    """Checked token ids, and what they say about the reply."""

    token_ids: list[int]
    reply: ReplySpec | None = None  # None for a raw prompt, whose output is all text
    find_boundaries: Callable[[], tuple[int, ...]] = field(default=tuple, compare=False, repr=False)
    images: tuple[Image, ...] = ()  # in the order of their tokens
    # For a gap in code.
    end_tokens: frozenset[int] = frozenset()  # besides the model's
    least_indent: int = 0
    is_trimmed: bool = False

    @cached_property
    def boundaries(self) -> tuple[int, ...]:
        """The offsets at which a later prompt is likely to branch off. Finding them takes up to three renderings."""
        return self.find_boundaries()
