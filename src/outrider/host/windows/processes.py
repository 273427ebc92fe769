"""Finds and starts programs on Windows, where npm installs each as a batch file."""

import ctypes
import errno
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

assert sys.platform == "win32"

_BATCH_SUFFIXES = (".bat", ".cmd")
_ENDED_BY_CTRL_C, _INTERRUPTED = 0xC000013A, 130


def find_program(name: str) -> str | None:
    """`shutil.which` would look in the current folder first, and so run whatever a cloned project has there."""
    folders = filter(None, (folder.strip('"') for folder in os.get_exec_path()))
    paths = (str(Path(folder, name + suffix)) for folder in folders for suffix in (".com", ".exe", *_BATCH_SUFFIXES))
    return next(filter(os.path.isfile, paths), None)


def command_line(command: Sequence[str]) -> str:
    """A batch file's is read by cmd.exe, which would obey an argument's `&`, `>` and `%`."""
    if not command[0].lower().endswith(_BATCH_SUFFIXES):
        return subprocess.list2cmdline(command)
    if any("\n" in word or "\r" in word for word in command):
        raise OSError(errno.EINVAL, "Windows cannot give a batch file an argument with a line break")
    shell = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    return f'"{shell}" /d /e:on /v:off /s /c "{" ".join(map(_quoted, command))}"'


def exit_status(code: int) -> int:
    """Python exits only with a code that fits a signed integer."""
    return _INTERRUPTED if code == _ENDED_BY_CTRL_C else ctypes.c_int32(code).value


def _quoted(word: str) -> str:
    """A doubled quote is one quote to the program, and leaves cmd.exe within quotes."""
    word = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word)
    return '"' + word.replace("%", "%%cd:~,%") + '"'  # an empty slice of a variable, which ends any other's name
