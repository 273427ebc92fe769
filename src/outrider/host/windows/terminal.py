"""Consoles and pipes on Windows."""

import contextlib
import io
import msvcrt
import os
import sys
import time
from ctypes import byref
from ctypes.wintypes import DWORD, HANDLE, LPVOID

assert sys.platform == "win32"

from outrider.host.windows.api import declare, kernel32

_OBEYS_ESCAPES = 1 | 4
_POLL_SECONDS = 0.002

_get_mode = declare(kernel32.GetConsoleMode, HANDLE, LPVOID)
_set_mode = declare(kernel32.SetConsoleMode, HANDLE, DWORD)
_peek = declare(kernel32.PeekNamedPipe, HANDLE, LPVOID, DWORD, LPVOID, LPVOID, LPVOID)


def is_console(descriptor: int) -> bool:
    """`isatty` also says so of NUL."""
    return _mode(descriptor) is not None


def prepare_output(stream: io.TextIOWrapper) -> None:
    try:
        descriptor = stream.fileno()
    except io.UnsupportedOperation:
        return
    if (mode := _mode(descriptor)) is None:
        stream.reconfigure(encoding=None if os.environ.get("PYTHONIOENCODING") else "utf-8", newline="\n")
    else:
        with contextlib.suppress(OSError):  # the console was set to behave as before Windows 10
            _set_mode(msvcrt.get_osfhandle(descriptor), mode | _OBEYS_ESCAPES)


def has_input(descriptor: int, wait_seconds: float) -> bool:
    """`select` takes only sockets. On a console, a line that has been begun counts."""
    deadline = time.monotonic() + wait_seconds
    while not _is_ready(descriptor):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _is_ready(descriptor: int) -> bool:
    if is_console(descriptor):
        return bool(msvcrt.kbhit())
    try:
        _peek(msvcrt.get_osfhandle(descriptor), None, 0, None, byref(count := DWORD()), None)
    except OSError:  # it is no pipe, or has ended
        return True
    return bool(count.value)


def _mode(descriptor: int) -> int | None:
    try:
        _get_mode(msvcrt.get_osfhandle(descriptor), byref(mode := DWORD()))
    except OSError:
        return None
    return mode.value
