"""How a process ended, in words."""

import signal

_WINDOWS_EXCEPTIONS = {
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000409: "Aborted",
}


def describe_exit(returncode: int) -> str:
    """`returncode` is as `subprocess` gives it."""
    if returncode < 0:
        return signal.strsignal(-returncode) or f"signal {-returncode}"
    return _WINDOWS_EXCEPTIONS.get(returncode) or f"exit status {returncode:{'#x' if returncode > 255 else 'd'}}"
