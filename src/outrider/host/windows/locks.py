"""Locks on Windows."""

import ctypes
import msvcrt
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path

assert sys.platform == "win32"

from outrider.host.windows.api import close_handle, declare, kernel32
from outrider.host.windows.files import Place

_LOCKED_OFFSET = 1 << 62  # no other process can read a locked byte, so it lies beyond the end of any file
_EXCLUSIVE_AT_ONCE = 3
_ERROR_LOCKED, _ERROR_EXISTS = 33, 183

_lock = declare(kernel32.LockFileEx, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
_unlock = declare(kernel32.UnlockFileEx, HANDLE, DWORD, DWORD, DWORD, LPVOID)
_create_mutex = declare(kernel32.CreateMutexW, LPVOID, BOOL, LPCWSTR, result=HANDLE, failure=None)


def try_lock(descriptor: int) -> bool:
    try:
        _lock(msvcrt.get_osfhandle(descriptor), _EXCLUSIVE_AT_ONCE, 0, 1, 0, byref(Place(offset=_LOCKED_OFFSET)))
    except OSError as error:
        if error.winerror == _ERROR_LOCKED:
            return False
        raise
    return True


def unlock(descriptor: int) -> None:
    _unlock(msvcrt.get_osfhandle(descriptor), 0, 1, 0, byref(Place(offset=_LOCKED_OFFSET)))


@contextmanager
def lock_folder(path: Path) -> Iterator[None]:
    """A folder takes no lock. So whoever makes the object that is named after it has it, on this machine."""
    status = path.stat()
    ctypes.set_last_error(0)
    try:
        handle = _create_mutex(None, False, rf"Global\outrider-{status.st_dev:x}-{status.st_ino:x}")
    except PermissionError:
        raise TimeoutError("another user keeps it locked") from None
    try:
        if ctypes.get_last_error() == _ERROR_EXISTS:
            raise TimeoutError("another process keeps it locked")
        yield
    finally:
        close_handle(handle)
