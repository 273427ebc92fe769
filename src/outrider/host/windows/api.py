"""Calls into Windows' libraries."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, HANDLE
from typing import Any

assert sys.platform == "win32"

# Our own instances: the prototypes on those of `ctypes.windll` are shared with every other package.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


def declare(function: Any, *parameters: type, result: type = BOOL, failure: object = 0) -> Callable[..., Any]:
    """The function, which now raises OSError where it would return `failure`."""

    def check(value: object, *_: object) -> object:
        if value == failure:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function.argtypes, function.restype, function.errcheck = parameters, result, check
    declared: Callable[..., Any] = function
    return declared


close_handle = declare(kernel32.CloseHandle, HANDLE)
