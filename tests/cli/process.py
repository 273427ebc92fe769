"""The command as a real process, with some of its streams on a terminal."""

import os
import select
import signal
import subprocess
import sys

import pytest

from outrider.models import open_checkpoint
from outrider.text import Tokenizer
from tests.support import TINY
from tests.support.systems import IS_WINDOWS, NO_TERMINAL, OWN_CONSOLE, interrupt

DIRECT = ("--temperature", "0", "--chat-template-kwargs", '{"enable_thinking": false}')
_PATIENCE_SECONDS = 60  # only so that a hang ends with what was seen


def only(text):
    """Flags that make the tiny model say this one token, again and again."""
    [token] = Tokenizer.load(open_checkpoint(TINY)).encode(text)
    return "--logit-bias", f"{token}=1000"


class Child:
    """It is read from the terminal if `terminal` names stdout or stderr, and else from its stdout."""

    def __init__(self, *args, terminal=(), env=None, entry=("-m", "outrider"), **streams):
        if terminal and IS_WINDOWS:
            pytest.skip(NO_TERMINAL)
        self._master, slave = os.openpty() if terminal else (None, None)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        settings = {"HF_HUB_OFFLINE": "1", "TERM": "xterm", "COLUMNS": "500", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": ""}
        settings["OUTRIDER_HISTORY"] = "off"
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
        try:
            self.process = subprocess.Popen(
                [sys.executable, *entry, *args],
                env=os.environ | settings | (env or {}),
                **OWN_CONSOLE,
                **(streams | dict.fromkeys(terminal, slave)),
            )
        finally:
            signal.signal(signal.SIGINT, inherited)
            if terminal:
                os.close(slave)
        self._source = self._master if {"stdout", "stderr"} & set(terminal) else None
        self._sink = self._master if "stdin" in terminal else None
        self._unread = b""

    def send(self, data):
        os.write(self._sink or self.process.stdin.fileno(), data)

    def read_until(self, marker):
        source = self._source or self.process.stdout.fileno()
        while marker not in self._unread:
            assert IS_WINDOWS or select.select([source], [], [], _PATIENCE_SECONDS)[0], self._unread[-2000:]
            try:
                chunk = os.read(source, 1 << 16)
            except OSError:  # how a terminal ends
                chunk = b""
            assert chunk, self._unread[-2000:]
            self._unread += chunk
        before, _, self._unread = self._unread.partition(marker)
        return before

    def interrupt(self):
        interrupt(self.process)

    def finish(self):
        """The exit status, and what is left in the pipes of stdout and stderr."""
        out, err = self.process.communicate(timeout=_PATIENCE_SECONDS)
        return self.process.returncode, out, err

    def close(self):
        with self.process:
            self.process.kill()
        if self._master:
            os.close(self._master)
