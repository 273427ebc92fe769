"""Everything that the commands read: files, pipes, arguments and JSON, in whatever encoding they come."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from outrider import host
from outrider.errors import OutriderError, RequestError

_CHUNK_BYTES = 1 << 16
_PAUSE_SECONDS = 0.02
_LONGEST_MARK_BYTES = 4
# A byte that cannot be decoded becomes a lone surrogate, which valid text never has, and spoils only its own line.
_MARK_ERRORS = "outrider.mark"
_UNDECODED = re.compile("[\ud800-\udfff]")
codecs.register_error(_MARK_ERRORS, lambda error: ("\udc80", getattr(error, "end", 0)))


def open_input(path: str) -> io.FileIO:
    """Opens a file, or standard input for `-`. It has no buffer, so the system knows whether a read would wait."""
    try:
        if path != "-":
            return io.FileIO(os.path.expanduser(path))  # noqa: PTH111, as Path raises for an unknown user
        if sys.stdin is None:
            raise OutriderError("Standard input is closed.")
        return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # unlike FileIO, it knows Windows' console
    except OSError as error:
        raise OutriderError(f"Cannot read {'standard input' if path == '-' else path}: {error.strerror}.") from None


def read_text(file: io.FileIO, what: str) -> str:
    return check_text("".join(_decode(file)), what)


def read_lines(file: io.FileIO) -> Iterator[tuple[int, str] | None]:
    """Each line that is not blank, with its number, for `check_text` to judge. None whenever a pipe pauses."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number = 0
    parts: list[str] = []
    for text in chain(_decode(file), ["\n"]):
        if not text:
            yield None
            continue
        *endings, rest = newlines.decode(text).split("\n")
        for ending in endings:
            number += 1
            line = "".join([*parts, ending]).lstrip("\ufeff")  # files that were joined keep their marks
            parts.clear()
            if line.strip():
                yield number, line
        parts.append(rest)


def check_text(text: str, what: str) -> str:
    if match := _UNDECODED.search(text):
        raise RequestError(f"{what} is not valid UTF-8, at character {match.start() + 1}. Save it as UTF-8.")
    if text.count("\0") * 3 > len(text):
        raise RequestError(f"{what} is full of NUL bytes, like UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text


def argument_text(what: str, text: str) -> str:
    """Text that Python decoded by the locale. What the locale could not decode is tried as UTF-8."""
    if _UNDECODED.search(text):
        try:
            return os.fsencode(text).decode()
        except UnicodeError:
            raise RequestError(f"{what} must be text in UTF-8 or in the locale's encoding.") from None
    return text


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(f"Invalid JSON at character {error.pos + 1}: {error.msg.removesuffix(' at')}.") from None
    except RecursionError:
        raise RequestError("The JSON is nested too deeply.") from None
    except ValueError:
        raise RequestError("The JSON has a number with too many digits.") from None


def _decode(file: io.FileIO) -> Iterator[str]:
    """The file's text as it arrives, and "" when none has. It is UTF-8, unless a byte-order mark says otherwise."""
    chunks, head = _chunks(file), b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _LONGEST_MARK_BYTES or b"\n" in head:
            break
    encoding = json.detect_encoding(head)
    if encoding.endswith(("-le", "-be")):  # a guess from NUL bytes, which would misread what `find -print0` writes
        encoding = "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_ERRORS)
    yield from map(decoder.decode, chain([head], chunks))
    yield decoder.decode(b"", final=True)


def _chunks(file: io.FileIO) -> Iterator[bytes]:
    """The file's bytes as they arrive, and b"" whenever a pipe pauses."""
    try:
        while True:
            chunk = file.read(_CHUNK_BYTES) if host.has_input(file, _PAUSE_SECONDS) else None
            if chunk == b"":
                return
            yield chunk or b""
    except OSError as error:
        raise OutriderError(f"Cannot read the input: {error.strerror}.") from None
