"""Carries a conversation's images through its chat template.

While the history is adapted to the template, each content is one string, in which a mark stands for an image.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from outrider.media import Image, limits, read_data_url, read_image
from outrider.text.chat_template import ChatTemplate
from outrider.text.conversation import Messages, Render
from outrider.text.formats.probe import CALL, MARK, USER, Probe

_SECRET = f"x{secrets.token_hex(12)}"  # no filter of a template rewrites it, and no user can type it
_MARK = re.compile(rf"{_SECRET}(\d+)x")  # with the image's index


class ImageSyntax(Protocol):
    """How a family writes an image in a prompt."""

    @property
    def placeholder(self) -> str:
        """All that the family's chat template writes for one image."""
        ...

    def expand(self, image: Image) -> str:
        """The text that takes the placeholder's place, with a token for each of the image's rows."""
        ...


def count_images(messages: Messages) -> int:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return sum(part["type"] != "text" for content in contents for part in content)


def with_marks(messages: Messages) -> tuple[Messages, list[Image]]:
    """Checked messages with a mark in place of each image, and the images, which are read here."""
    limits.check_count(count_images(messages))
    images: list[Image] = []

    def as_text(part: Mapping[str, Any], role: str) -> str:
        if part["type"] == "text":
            return str(part["text"])
        name = f"Image {len(images) + 1}"
        if part["type"] == "image_url":  # an agent labels a file by its name, and cannot mend its history
            images.append(read_data_url(name, part["image_url"], may_be_mislabelled=role != "user"))
        else:
            images.append(read_image(name, part["image"]))
        return _mark(len(images) - 1)

    marked = [
        message | {"content": "".join(as_text(part, message["role"]) for part in content)}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]
    return marked, images


class ImageWriter:
    """Writes one conversation's marked images as the model's template and processor do."""

    def __init__(self, template: ChatTemplate, syntax: ImageSyntax, images: Sequence[Image]) -> None:
        self._probe, self._syntax, self._images = Probe(template), syntax, images

    def render(self, render: Render, messages: Messages) -> str:
        """The text of messages, with each image's mark where the template puts the image.

        A template gets an image as a part wherever it takes one, as it may write something around it.
        """
        marks: list[str] = []
        with_parts = []
        for message in messages:
            pieces = _MARK.split(message.get("content", "")) if message["role"] in self._roles else []
            marks += map(_mark, pieces[1::2])
            with_parts.append(message | {"content": _parts(pieces)} if len(pieces) > 1 else message)
        first, *others = render(with_parts).split(self._syntax.placeholder)
        if len(others) != len(marks):  # it has left out a message, and only the marks can tell which
            return render(messages)
        return first + "".join(mark + text for mark, text in zip(marks, others, strict=True))

    def expand(self, text: str) -> str:
        """The text with each image's tokens in place of its mark."""
        return _MARK.sub(lambda mark: self._syntax.expand(self._images[int(mark[1])]), text)

    def render_expanded(self, render: Render, messages: Messages) -> str:
        return self.expand(render(messages))

    @cached_property
    def _roles(self) -> set[str]:
        """The roles in whose messages the template writes an image part."""
        content = _parts([MARK, "0", ""])
        call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        probes: dict[str, Messages] = {
            "user": [{"role": "user", "content": content}],
            "tool": [USER, call, {"role": "tool", "tool_call_id": CALL["id"], "content": content}],
        }
        return {role for role, probe in probes.items() if self._syntax.placeholder in self._probe.render(probe)}


def images_in(text: str, images: Sequence[Image]) -> tuple[Image, ...]:
    """The images whose marks a text has, in its order."""
    return tuple(images[int(index)] for index in _MARK.findall(text))


def _mark(index: int | str) -> str:
    return f"{_SECRET}{index}x"


def _parts(pieces: list[str]) -> list[dict[str, str]]:
    """The parts of a content that was split at its marks."""
    return [{"type": "image"} if i % 2 else {"type": "text", "text": text} for i, text in enumerate(pieces) if text]
