"""What tests do differently on Windows, and marks for those that cannot apply there."""

import ctypes
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
# For Popen. A console's Ctrl-C reaches all its processes, so a child that is to get one has a console of its own.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}
MOST_LEVELS, BODY_LEVELS = (85, 95) if IS_WINDOWS else (100, 200)  # of nesting: in a value, and in a whole body
NO_TERMINAL = "Windows has no pseudo-terminal that Python can open. scripts/check-windows uses a console from outside"
_TYPE_CTRL_C = """import ctypes, sys
calls = ctypes.windll.kernel32
calls.FreeConsole()
assert calls.AttachConsole(int(sys.argv[1])) and calls.SetConsoleCtrlHandler(None, True)
assert calls.GenerateConsoleCtrlEvent(0, 0)"""


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows {reason}")


def _can_link():
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to("absent")
        return link.is_symlink()
    return False


CAN_LINK = _can_link()
needs_links = pytest.mark.skipif(not CAN_LINK, reason="this user may make no symbolic links")
needs_signals = not_on_windows("sends no POSIX signals between processes")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
needs_recorded_bits = pytest.mark.skipif(sys.platform != "linux", reason="another C library gives other native bits")
only_on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="it is about Windows")


def set_home(monkeypatch, folder):
    monkeypatch.setenv("USERPROFILE" if IS_WINDOWS else "HOME", str(folder))


def interrupt(process):
    """As Ctrl-C does. The process was started with OWN_CONSOLE."""
    if IS_WINDOWS:
        command = [sys.executable, "-IS", "-c", _TYPE_CTRL_C, str(process.pid)]
        subprocess.run(command, input=b"", capture_output=True, check=True)
    else:
        process.send_signal(signal.SIGINT)


def others_have_access(path):
    """To a file or a folder, for reading or for anything else."""
    if not IS_WINDOWS:
        return bool(path.stat().st_mode & 0o77)
    from tests.support.windows_rights import holders

    return bool(holders(path) & {"AU", "BU", "WD"})  # all who have signed in, all users, everyone


def let_others_write(path):
    if IS_WINDOWS:
        from tests.support.windows_rights import open_to_everyone

        open_to_everyone(path)
    else:
        path.chmod(path.stat().st_mode | 0o666)
