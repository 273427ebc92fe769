"""A chat as a file, for `/save`."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from outrider import host
from outrider.cli import output
from outrider.cli.answer import Message
from outrider.errors import RequestError


class Transcripts:
    """Saves one chat. It writes over no file but one that it wrote."""

    def __init__(self, image_paths: Sequence[str]) -> None:
        """The paths are those of the images in the first message."""
        self._image_paths = [os.path.abspath(os.path.expanduser(path)) for path in image_paths]  # noqa: PTH100, PTH111
        self._written: set[Path] = set()

    def save(self, name: str, messages: Sequence[Message]) -> Path:
        """Writes Markdown or, if the name ends as JSON's do, a line for `outrider batch`."""
        path = Path(os.path.expanduser(name.strip("'\"") or time.strftime("chat-%Y%m%d-%H%M%S.md")))  # noqa: PTH111
        messages = [self._with_paths(message) for message in messages]
        if path.suffix.lower() in (".json", ".jsonl"):
            text = output.json_line({"messages": messages})
        else:
            text = "\n".join(f"## {message['role'].capitalize()}\n\n{_as_markdown(message)}\n" for message in messages)
        try:
            if path not in self._written:
                path.touch(exist_ok=False)
                self._written.add(path)
            _replace(path, text.encode(errors="replace"))
        except FileExistsError:
            raise RequestError(f"{path} exists. Give another name.") from None
        except (OSError, ValueError) as error:
            raise RequestError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from None
        return path

    def _with_paths(self, message: Message) -> Message:
        if isinstance(message["content"], str):
            return message
        images = [{"type": "image", "image": path} for path in self._image_paths]
        return message | {"content": [*images, message["content"][-1]]}


def _replace(path: Path, data: bytes) -> None:
    """A failed write leaves the earlier save whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        host.replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _as_markdown(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n\n".join(f"![](<{part['image']}>)" if "image" in part else part["text"] for part in content)
