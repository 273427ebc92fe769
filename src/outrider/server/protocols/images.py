"""Each API's form of an image, and the content that texts and images make."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, ClassVar, Literal, Protocol

from outrider.media import is_data_url
from outrider.server.client import Json
from outrider.server.protocols.fields import Fields, Tagged
from outrider.server.protocols.notes import as_text_part, left_out


class Address(Fields):
    url: str


class ImageUrlPart(Fields):
    """An image in chat completions."""

    type: Literal["image_url"]
    image_url: Address | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class InputImage(Fields):
    """An image in responses."""

    refused: ClassVar = {"file_id": "This server stores nothing: send a data URL as image_url."}
    type: Literal["input_image"]
    image_url: str

    @property
    def url(self) -> str:
        return self.image_url


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: str
    data: str


class ImageBlock(Fields):
    """An image in Anthropic's messages."""

    type: Literal["image"]
    source: Tagged[Base64Source]

    @property
    def url(self) -> str:
        return f"data:{self.source.media_type};base64,{self.source.data}"


_IMAGES = ImageUrlPart, InputImage, ImageBlock


class _Text(Protocol):
    text: str


Part = _Text | ImageUrlPart | InputImage | ImageBlock


def as_result_parts(content: Any, image_type: str) -> Any:
    """The content of a tool's result, in which every part is text, or an image of this API that brings its data."""

    def is_image(part: Any) -> bool:
        match part:
            case {"type": kind} if kind != image_type:
                return False
            case {"type": "image", "source": {"type": "base64", "media_type": str(), "data": str()}}:
                return True
            case {"type": "input_image", "file_id": str()}:
                return False
            case {"type": "input_image", "image_url": str(url)} | {
                "type": "image_url",
                "image_url": str(url) | {"url": str(url)},
            }:
                return is_data_url(url)
        return False

    return (
        [part if is_image(part) else as_text_part(part) for part in content] if isinstance(content, list) else content
    )


def plain_content(content: str | Iterable[Part], gap: str = "", *, keeps_images: bool = True) -> str | list[Json]:
    """A content as a `Conversation` takes it, with `gap` between neighbouring texts. An image not kept is a note.

    Every image becomes an `image_url` part, which can name no file.
    """
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for is_kept, run in groupby(content, lambda part: keeps_images and isinstance(part, _IMAGES)):
        if is_kept:
            parts += [{"type": "image_url", "image_url": part.url} for part in run if isinstance(part, _IMAGES)]
        else:
            texts = [left_out(part.type) if isinstance(part, _IMAGES) else part.text for part in run]
            parts.append({"type": "text", "text": gap.join(texts)})
    return parts if any("image_url" in part for part in parts) else "".join(part["text"] for part in parts)
