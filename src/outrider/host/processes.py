"""Runs another program on this process's terminal."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from types import FrameType

# A terminal sends these to the program too. Each system has only some.
_TYPED = [getattr(signal, name) for name in ("SIGINT", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)]
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def run_in_foreground(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs a program to its end, and returns its exit status as a shell reports it. Call it on the main thread.

    Meanwhile Ctrl-C is the program's alone. A signal to end is passed on to it, and a second SIGTERM kills it.
    """
    process: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if number in _ENDING:
            received.append(number)
            if process and received.count(signal.SIGTERM) > 1:
                process.kill()
            elif process:
                process.send_signal(number)

    # The program would inherit an ignored signal, but not a handler. What nohup has ignored stays so.
    heeded = [number for number in _TYPED + _ENDING if signal.getsignal(number) is not signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        process = subprocess.Popen(command, env=environment)
        if received:  # while it started
            process.send_signal(received[0])
        status = process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
