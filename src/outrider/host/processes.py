"""Finds another program, and runs it on this process's terminal."""

import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Self

if sys.platform == "win32":
    from outrider.host.windows import processes as windows

IS_POSIX = sys.platform != "win32"
# A terminal sends these to the program too. Each system has only some.
_TYPED = [getattr(signal, name) for name in ("SIGINT", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)]
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Those that ask a server to stop. On Windows no other process can send SIGTERM, and Ctrl-Break takes its place.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


def find_program(name: str) -> str | None:
    """Its path, if it is on the PATH."""
    if sys.platform == "win32":
        return windows.find_program(name)
    return shutil.which(name)


def command_line(command: Sequence[str]) -> str | Sequence[str]:
    """What `subprocess` must be given, so that the program gets these arguments unchanged. Raises OSError."""
    if sys.platform == "win32":
        return windows.command_line(command)
    return command


def as_typed(command: Sequence[str]) -> str:
    """The command as a user would type it."""
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)


class Foreground:
    """A block of the main thread in which signals are meant for the program that it runs, and stop nothing here.

    Ctrl-C is the program's alone. A signal to end is passed on to it, and a second SIGTERM kills it.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._received: list[int] = []

    def __enter__(self) -> Self:
        # The program would inherit an ignored signal, but not a handler. What nohup has ignored stays so.
        heeded = [number for number in _TYPED + _ENDING if signal.getsignal(number) is not signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._pass_on) for number in heeded}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Runs a program to its end, and returns its exit status as a shell reports it."""
        self._process = subprocess.Popen(command_line(command), env=environment)
        if self._received:  # while it started
            self._process.send_signal(self._received[0])
        status = self._process.wait()
        if sys.platform == "win32":
            return windows.exit_status(status)
        return status if status >= 0 else 128 - status

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if number in _ENDING:
            self._received.append(number)
            if self._process and self._received.count(signal.SIGTERM) > 1:
                self._process.kill()
            elif self._process:
                self._process.send_signal(number)
