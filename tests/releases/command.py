"""Runs `python -m outrider`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_PATIENCE_SECONDS = 600  # only so that a hang ends
_WIDE_HELP = {"TERMINAL_WIDTH": "1000", "TYPER_USE_RICH": "1"}


def outrider(*args):
    """Runs a command that must succeed."""
    _python("-m", "outrider", *args)


@contextmanager
def running(*args, **options):
    """Gives a command's process, and kills it afterwards."""
    with subprocess.Popen([sys.executable, "-m", "outrider", *map(str, args)], encoding="utf-8", **options) as process:
        try:
            yield process
        finally:
            process.kill()


def help_pages():
    """The help of every command, as `print_help.py` gives it."""
    return json.loads(_python(Path(__file__).with_name("print_help.py"), **_WIDE_HELP))


def _python(*args, **environment):
    line, environment = [sys.executable, *map(str, args)], os.environ | environment
    done = subprocess.run(line, env=environment, capture_output=True, encoding="utf-8", timeout=_PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout
