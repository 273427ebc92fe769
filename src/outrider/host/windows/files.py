"""Files on Windows. See `host/files.py` for what each function is to do."""

import contextlib
import ctypes
import errno
import msvcrt
import os
import sys
from ctypes import byref, c_int64, c_uint64
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path

import numpy as np

assert sys.platform == "win32"

from outrider.host.windows.api import declare, kernel32
from outrider.host.windows.security import private_attributes

_READ_AND_WRITE, _SHARE_ALL = 0xC0000000, 7  # so it can be renamed or deleted while it is open
_CREATE_NEW, _OPEN_ALWAYS, _NORMAL = 1, 4, 0x80
_BASIC_INFO, _END_OF_FILE_INFO, _SET_SPARSE = 0, 6, 0x900C4
_ERROR_END_OF_FILE = 38
_MOST_BYTES_AT_ONCE = 16 << 20  # a network drive may refuse much more
_MOST_PATH_CHARS = 247  # a folder's, unless an administrator has lifted the limit

_create = declare(
    kernel32.CreateFileW, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, result=HANDLE, failure=HANDLE(-1).value
)
_read = declare(kernel32.ReadFile, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_write = declare(kernel32.WriteFile, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_control = declare(kernel32.DeviceIoControl, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID)
_get_info = declare(kernel32.GetFileInformationByHandleEx, HANDLE, DWORD, LPVOID, DWORD)
_set_info = declare(kernel32.SetFileInformationByHandle, HANDLE, DWORD, LPVOID, DWORD)


class Place(ctypes.Structure):
    """An offset in a file, as an OVERLAPPED."""

    _fields_ = (("internal", LPVOID * 2), ("offset", c_uint64), ("event", HANDLE))


def open_private(path: Path, *, follow_link: bool, is_new: bool) -> int:
    # Not by FILE_FLAG_OPEN_REPARSE_POINT, which would also bypass OneDrive.
    if not follow_link and path.is_symlink():
        raise OSError(errno.ELOOP, "It is a symbolic link", str(path))
    how = _CREATE_NEW if is_new else _OPEN_ALWAYS
    handle = _create(str(path), _READ_AND_WRITE, _SHARE_ALL, byref(private_attributes()), how, _NORMAL, None)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)  # in binary mode


def read_some(descriptor: int, target: memoryview, offset: int) -> int:
    size_bytes, count = min(len(target), _MOST_BYTES_AT_ONCE), DWORD()
    try:
        _read(msvcrt.get_osfhandle(descriptor), _address(target), size_bytes, byref(count), byref(Place(offset=offset)))
    except OSError as error:
        if error.winerror != _ERROR_END_OF_FILE:
            raise
    return count.value


def write_some(descriptor: int, data: memoryview, offset: int) -> int:
    size_bytes, count = min(len(data), _MOST_BYTES_AT_ONCE), DWORD()
    _write(msvcrt.get_osfhandle(descriptor), _address(data), size_bytes, byref(count), byref(Place(offset=offset)))
    return count.value


def set_size(descriptor: int, size_bytes: int) -> None:
    """`os.ftruncate` would write zeros all the way. So would a write near the end of a file that is not sparse."""
    handle, size = msvcrt.get_osfhandle(descriptor), c_int64(size_bytes)
    with contextlib.suppress(OSError):  # not every file system has holes
        _control(handle, _SET_SPARSE, None, 0, None, 0, byref(DWORD()), None)
    _set_info(handle, _END_OF_FILE_INFO, byref(size), ctypes.sizeof(size))


def changed_at(descriptor: int) -> int:
    """Python's `st_ctime` is the time of creation."""
    info = (c_int64 * 5)()  # the times of creation, access, writing and change, then the attributes
    _get_info(msvcrt.get_osfhandle(descriptor), _BASIC_INFO, info, ctypes.sizeof(info))
    return int(info[3])


def with_room(folder: Path, name_chars: int) -> Path:
    """A path that begins with the prefix may be long, but Windows takes it literally: it must have no `..` or `/`."""
    text = os.path.abspath(folder)  # noqa: PTH100 - Path.resolve would follow links
    if len(text) + name_chars <= _MOST_PATH_CHARS or text.startswith(("\\\\?\\", "\\\\.\\")):
        return folder
    return Path(rf"\\?\UNC{text[1:]}" if text.startswith("\\\\") else rf"\\?\{text}")


def _address(view: memoryview) -> int:
    """ctypes gives that of a writable buffer only."""
    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])
