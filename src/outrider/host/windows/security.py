"""Files that are one user's own. Windows ignores a file's mode, and keeps a list of who may do what with it."""

import ctypes
import msvcrt
import sys
from ctypes import byref
from ctypes.wintypes import BOOL, BYTE, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR, WORD
from functools import cache

assert sys.platform == "win32"

from outrider.host.windows.api import advapi32, close_handle, declare, kernel32

_SYSTEM, _ADMINISTRATORS, _OWNER = "S-1-5-18", "S-1-5-32-544", "S-1-3-4"  # the first two are as root is
_THIS_PROCESS, _TOKEN_QUERY, _TOKEN_USER = HANDLE(-1), 8, 1
_FILE_OBJECT, _OWNER_AND_LIST = 1, 1 | 4
_DENIES = 1
_MAY_CHANGE = 0x500C0006  # the data, the list or the owner, by their own rights or by generic ones

_open_token = declare(advapi32.OpenProcessToken, HANDLE, DWORD, LPVOID)
_read_token = declare(advapi32.GetTokenInformation, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
_spell_id = declare(advapi32.ConvertSidToStringSidW, LPVOID, LPVOID)
_parse = declare(advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW, LPCWSTR, DWORD, LPVOID, LPVOID)
_read_security = declare(advapi32.GetSecurityInfo, HANDLE, DWORD, DWORD, *[LPVOID] * 5, result=DWORD, failure=None)
_get_entry = declare(advapi32.GetAce, LPVOID, DWORD, LPVOID)
_free = declare(kernel32.LocalFree, LPVOID, failure=None)


class _Attributes(ctypes.Structure):  # SECURITY_ATTRIBUTES
    _fields_ = (("size", DWORD), ("descriptor", LPVOID), ("is_inherited", BOOL))


class _List(ctypes.Structure):  # ACL
    _fields_ = (("revision", WORD), ("size", WORD), ("count", WORD))


class _Entry(ctypes.Structure):  # ACCESS_ALLOWED_ACE
    _fields_ = (("kind", BYTE), ("flags", BYTE), ("size", WORD), ("rights", DWORD), ("holder", DWORD))


@cache
def private_attributes() -> ctypes.Structure:
    """Those of a new file that takes no rights from its folder. The user is named, so an elevated run shares it."""
    descriptor = LPVOID()
    _parse(
        "D:P" + "".join(f"(A;;FA;;;{who})" for who in (_SYSTEM, _ADMINISTRATORS, _user())), 1, byref(descriptor), None
    )
    return _Attributes(ctypes.sizeof(_Attributes), descriptor, False)


def is_private(descriptor: int) -> bool:
    owner, entries, whole = LPVOID(), LPVOID(), LPVOID()
    handle = msvcrt.get_osfhandle(descriptor)
    if code := _read_security(
        handle, _FILE_OBJECT, _OWNER_AND_LIST, byref(owner), None, byref(entries), None, byref(whole)
    ):
        raise ctypes.WinError(code)
    try:
        if not (owner.value and entries.value):  # as on FAT, where all may do all
            return False
        return {_spelled(owner.value), *_writers(entries.value)} <= {_user(), _SYSTEM, _ADMINISTRATORS, _OWNER}
    finally:
        _free(whole)


def _writers(entries: int) -> set[str]:
    writers = set()
    for index in range(_List.from_address(entries).count):
        _get_entry(entries, index, byref(found := ctypes.POINTER(_Entry)()))
        entry = found.contents
        if entry.kind != _DENIES and entry.rights & _MAY_CHANGE:
            writers.add(_spelled(ctypes.addressof(entry) + _Entry.holder.offset))
    return writers


@cache
def _user() -> str:
    token, answer = HANDLE(), (LPVOID * 32)()  # it begins with the address of the id, which follows
    _open_token(_THIS_PROCESS, _TOKEN_QUERY, byref(token))
    try:
        _read_token(token, _TOKEN_USER, answer, ctypes.sizeof(answer), byref(DWORD()))
    finally:
        close_handle(token)
    return _spelled(answer[0] or 0)


def _spelled(security_id: int) -> str:
    _spell_id(security_id, byref(text := LPWSTR()))
    try:
        return text.value or ""
    finally:
        _free(text)
