"""The command on a terminal of its own, whose screen pyte emulates."""

import os
import select
import subprocess
import sys

import pyte
import pytest

from tests.support.systems import IS_WINDOWS, NO_TERMINAL

_PATIENCE_SECONDS = 120  # only so that a hang ends with what was seen
# It takes the terminal as its own, so that Ctrl-C reaches it even if the tests are a background job.
_START = """import fcntl, signal, termios
fcntl.ioctl(0, termios.TIOCSCTTY)
signal.signal(signal.SIGINT, signal.default_int_handler)
from outrider.cli import main
main()"""


class Screen:
    """What a terminal shows, with the lines that have scrolled off it."""

    def __init__(self, columns=80, rows=24):
        self.cells = pyte.HistoryScreen(columns, rows, history=10_000)
        self.feed = pyte.ByteStream(self.cells).feed

    @property
    def rows(self):
        rows = [*self.cells.history.top, *(self.cells.buffer[y] for y in range(self.cells.lines))]
        return [[row[x] for x in range(self.cells.columns)] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows).rstrip()


class Terminal(Screen):
    def __init__(self, *args, env, code=_START):
        if IS_WINDOWS:
            pytest.skip(NO_TERMINAL)
        import termios

        super().__init__()
        self.master, slave = os.openpty()
        termios.tcsetwinsize(slave, (self.cells.lines, self.cells.columns))
        self.cells.write_process_input = self.press  # it says where its cursor is
        settings = {"HF_HUB_OFFLINE": "1", "TERM": "xterm", "PYTHONUTF8": "1", "COLUMNS": "", "LINES": ""}
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, *map(str, args)],
            env=os.environ | settings | env,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()
        os.close(self.master)

    @property
    def has_echo(self):
        import termios

        return bool(termios.tcgetattr(self.master)[3] & termios.ECHO)

    def press(self, keys):
        os.write(self.master, keys.encode())

    def wait_for(self, condition):
        while not condition(self.text):
            assert select.select([self.master], [], [], _PATIENCE_SECONDS)[0], self.text
            self.feed(os.read(self.master, 1 << 16))
        return self.text

    def wait_for_prompt(self, after=""):
        """The text that is new since `after`, once a new prompt is waiting."""
        return self.wait_for(lambda text: text.endswith("\n>>>") and text != after)[len(after) :]

    def enter(self, keys):
        before = self.text
        self.press(keys + "\r")
        return self.wait_for_prompt(before)
