"""A file's access list on Windows, by other calls than `host/` makes: through its text, which is called SDDL."""

import ctypes
import re
from ctypes import byref

_calls = ctypes.windll.advapi32
_ACCESS_LIST = 4


def holders(path):
    data, size, text = ctypes.create_string_buffer(4096), ctypes.c_ulong(), ctypes.c_wchar_p()
    assert _calls.GetFileSecurityW(str(path), _ACCESS_LIST, data, len(data), byref(size))
    assert _calls.ConvertSecurityDescriptorToStringSecurityDescriptorW(data, 1, _ACCESS_LIST, byref(text), None)
    return set(re.findall(r"\(A;(?:[^;]*;){4}([^)]+)\)", text.value))


def open_to_everyone(path):
    data = ctypes.c_void_p()
    assert _calls.ConvertStringSecurityDescriptorToSecurityDescriptorW("D:(A;OICI;FA;;;WD)", 1, byref(data), None)
    assert _calls.SetFileSecurityW(str(path), _ACCESS_LIST, data)
