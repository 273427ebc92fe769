"""The server's event loop on Windows. Neither of asyncio's own will do.

The default one stops listening for good when a client resets a connection that it has not yet accepted, and never
counts one that is reset later as closed. The other fails with more than 512 sockets.
"""

import asyncio
import ctypes
import errno
import selectors
import sys
from ctypes.wintypes import INT, LPVOID, SHORT, ULONG
from math import ceil
from typing import Any

assert sys.platform == "win32"

from outrider.host.windows.api import declare

_READABLE, _WRITABLE = 0x100, 0x10

_poll = declare(ctypes.WinDLL("ws2_32", use_last_error=True).WSAPoll, LPVOID, ULONG, INT, result=INT, failure=-1)


class _Watched(ctypes.Structure):  # WSAPOLLFD
    _fields_ = (("socket", ctypes.c_size_t), ("wanted", SHORT), ("found", SHORT))


class _PollSelector(selectors.SelectSelector):
    """Waits on any number of sockets. A loop always has one, by which other threads wake it."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys = list(self.get_map().values())
        watched = (_Watched * len(keys))(*(_Watched(key.fd, _wanted(key.events)) for key in keys))
        if not _poll(watched, len(keys), -1 if timeout is None else ceil(max(timeout, 0) * 1000)):
            return []
        return [(key, key.events & _events(each.found)) for key, each in zip(keys, watched, strict=True) if each.found]


def new_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop(_PollSelector())
    loop.set_exception_handler(_report)
    return loop


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Accepting a connection that was reset raises here, which is no fault of the server's."""
    was_reset = getattr(context.get("exception"), "errno", None) in (errno.WSAECONNRESET, errno.WSAENOTCONN)
    if not was_reset or "handle" not in context:  # a task's exception is a fault all the same
        loop.default_exception_handler(context)


def _wanted(events: int) -> int:
    return _READABLE * bool(events & selectors.EVENT_READ) | _WRITABLE * bool(events & selectors.EVENT_WRITE)


def _events(found: int) -> int:
    """An error or a hang-up is news to both the reader and the writer."""
    return selectors.EVENT_READ * bool(found & ~_WRITABLE) | selectors.EVENT_WRITE * bool(found & ~_READABLE)
