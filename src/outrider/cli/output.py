"""Everything that the commands print. Results go to stdout, and all else to stderr."""

import codecs
import contextlib
import io
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from outrider import host
from outrider.errors import OutriderError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline
# JSON allows these as they are, but a terminal obeys them or a reader splits lines at them.
_RISKY_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029]")


class OutputClosed(Exception):
    """Raised when whoever read stdout has gone, as `head` does."""


class LogFormatter(logging.Formatter):
    """Formats a log record for a terminal. It may name a file, and a file's name may have control characters."""

    def format(self, record: logging.LogRecord) -> str:
        return defused(super().format(record))


def prepare_streams() -> None:
    """Makes sure that stdout and stderr exist, and take any character whatever the locale."""
    if logging.lastResort:  # it prints the library's warnings
        logging.lastResort.setFormatter(LogFormatter())
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w", errors="ignore"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            host.prepare_output(stream)
            stream.reconfigure(errors="backslashreplace")


def write(text: str) -> None:
    """Prints to stdout. A terminal gets no control characters, as it would obey them; a pipe or a file gets all."""
    try:
        sys.stdout.write(defused(text.replace("\r", "")) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        if host.has_reader_gone(error):
            raise OutputClosed from None
        raise OutriderError(f"Cannot write the output: {error.strerror}.") from None


def write_json(value: Any) -> None:
    """Prints one line of strict JSON, valid UTF-8 in any locale. A number that is not finite is null."""
    is_utf8 = codecs.lookup(getattr(sys.stdout, "encoding", None) or "ascii").name == "utf-8"
    write(json_line(value, is_ascii=not is_utf8))


def json_line(value: Any, *, is_ascii: bool = False) -> str:
    line = json.dumps(_strict(value), ensure_ascii=is_ascii, allow_nan=False)
    return _RISKY_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"


def write_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: Sequence[int]) -> None:
    """Prints a table, with the `numeric` columns set to the right. No cell is ever cut or wrapped."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index in numeric else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    rendered = io.StringIO()
    Console(file=rendered, width=1000, color_system=None).print(table)
    write("".join(f"{line.rstrip()}\n" for line in rendered.getvalue().splitlines()))


def note(paragraph: str, *, end: str = "\n") -> None:
    """Prints one line to stderr. A command does not fail because nobody reads that."""
    _write_stderr(defused(re.sub(r"\s*\n\s*", " ", paragraph)) + end)


def aside(text: str) -> None:
    """Prints to stderr, line breaks and all, and dimmed on a terminal."""
    is_dimmed = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    text = defused(text.replace("\r", ""))
    _write_stderr(f"\x1b[2m{text}\x1b[0m" if is_dimmed else text)


def _write_stderr(text: str) -> None:
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def defused(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _strict(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return None
        case str():
            return value.encode(errors="replace").decode()  # an error may quote a lone surrogate
        case dict():
            return {_strict(key): _strict(item) for key, item in value.items()}
        case list() | tuple():
            return [_strict(item) for item in value]
    return value


def _discard(stream: TextIO) -> None:
    """Points a broken stream at the null device. Python flushes it again as it exits, and would complain."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
