"""Terminals and pipes."""

import errno
import io
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

if sys.platform == "win32":
    from outrider.host.windows import terminal as windows
else:
    import termios

_LOCAL_MODES = 3


def is_terminal(stream: IO[Any]) -> bool:
    """Whether a person could type or read there."""
    if sys.platform == "win32":
        return stream.isatty() and windows.is_console(stream.fileno())
    return stream.isatty()


def prepare_output(stream: io.TextIOWrapper) -> None:
    """Makes a stream as it is on other systems: a console obeys escapes, and a pipe or a file gets UTF-8 and LF."""
    if sys.platform == "win32":
        windows.prepare_output(stream)


def has_reader_gone(error: OSError) -> bool:
    """Whether a write failed because its pipe was closed at the other end."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def has_input(file: io.FileIO, wait_seconds: float) -> bool:
    """Whether a read would return at once, as it might not from a pipe or a terminal."""
    if sys.platform == "win32":
        return windows.has_input(file.fileno(), wait_seconds)
    return bool(select.select([file], [], [], wait_seconds)[0])


@contextmanager
def without_echo(descriptor: int) -> Iterator[None]:
    """What is typed waits unseen, with no limit on a line's length. Ctrl-C still interrupts."""
    if sys.platform == "win32":  # a console echoes only while it is being read
        yield
    else:
        before, quiet = termios.tcgetattr(descriptor), termios.tcgetattr(descriptor)
        quiet[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
        try:
            termios.tcsetattr(descriptor, termios.TCSANOW, quiet)
            yield
        finally:
            with suppress(termios.error):  # its window may have been closed
                termios.tcsetattr(descriptor, termios.TCSANOW, before)
