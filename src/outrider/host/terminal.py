"""A terminal's settings."""

import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOCAL_MODES = 3


@contextmanager
def without_echo(descriptor: int) -> Iterator[None]:
    """What is typed waits unseen, with no limit on a line's length. Ctrl-C still interrupts."""
    before, quiet = termios.tcgetattr(descriptor), termios.tcgetattr(descriptor)
    quiet[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    try:
        termios.tcsetattr(descriptor, termios.TCSANOW, quiet)
        yield
    finally:
        with suppress(termios.error):  # its window may have been closed
            termios.tcsetattr(descriptor, termios.TCSANOW, before)
