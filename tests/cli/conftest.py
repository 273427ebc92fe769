import json
import shutil
import sys
from typing import NamedTuple

import pytest

from outrider.cli.app import execute
from tests.cli.process import Child
from tests.support import TINY


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs a command line in this process, which is much quicker than starting one."""

    def run(*args, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", file)
            status = execute([str(arg) for arg in args])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def spawn():
    children = []

    def start(*args, **how):
        children.append(Child(*args, **how))
        return children[-1]

    yield start
    for child in children:
        child.close()


@pytest.fixture
def weightless(tmp_path):
    """The tiny model's small files. Any attempt to load it is an error about its weights."""
    return shutil.copytree(TINY, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
