"""The command line. This file imports little, so that Ctrl-C is handled before the slow imports begin."""

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

_INTERRUPTED = 128 + signal.SIGINT


def main() -> NoReturn:
    _on_interrupt(_quit)  # an extension module that is being imported may turn KeyboardInterrupt into ImportError
    from outrider.cli.app import execute

    try:
        _on_interrupt(signal.default_int_handler)
        status = execute(sys.argv[1:])
        _on_interrupt(_quit)
    except KeyboardInterrupt:
        _quit()
    if status == _INTERRUPTED:
        _quit()
    sys.exit(status)


def _on_interrupt(handler: Callable[..., object]) -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a shell's background job is meant to ignore it
        signal.signal(signal.SIGINT, handler)


def _quit(*_: object) -> NoReturn:
    """Exits at once. Output is flushed as it is written, and an orderly exit would wait for a download's threads."""
    os._exit(_INTERRUPTED)
