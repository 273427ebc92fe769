"""What `host/` promises of files and programs on every system."""

import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outrider import host
from tests.support.systems import IS_WINDOWS, IS_WINE, let_others_write, only_on_windows, others_have_access

EVERY_BYTE = bytes(range(256)) + b"\r\n\x1a\n"


@pytest.fixture
def descriptor(tmp_path):
    descriptor = host.open_private(tmp_path / "file")
    yield descriptor
    os.close(descriptor)


def test_no_byte_is_translated(descriptor, tmp_path):
    os.write(descriptor, EVERY_BYTE)
    host.write_at(descriptor, EVERY_BYTE, len(EVERY_BYTE))
    assert host.read_at(descriptor, 1000, 0) == (tmp_path / "file").read_bytes() == 2 * EVERY_BYTE
    assert host.read_at(descriptor, 10, 1000) == host.read_at(descriptor, 0, 0) == b""


def test_offsets_beyond_4_gib(descriptor):
    host.set_size(descriptor, 5 << 30)
    host.write_at(descriptor, b"far", (4 << 30) + 1)
    assert (host.read_at(descriptor, 5, 4 << 30), host.read_at(descriptor, 5, 0)) == (b"\0far\0", bytes(5))
    assert host.map_file(descriptor, 5 << 30, in_huge_pages=False)[4 << 30 :][:4].tobytes() == b"\0far"
    host.set_size(descriptor, 3)
    assert os.fstat(descriptor).st_size == 3


def test_threads_share_a_descriptor(descriptor):
    host.write_at(descriptor, data := np.random.default_rng(0).bytes(100_000), 0)
    with ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(lambda at: host.read_at(descriptor, 500, at), range(0, len(data), 500))) == data


def test_a_private_file_takes_no_rights_from_its_folder(tmp_path):
    (folder := tmp_path / "open").mkdir()
    let_others_write(folder)
    descriptor = host.open_private(path := folder / "file", is_new=True)
    assert (others_have_access(path), host.is_private(descriptor)) == (False, True)
    let_others_write(path)
    assert (others_have_access(path), host.is_private(descriptor)) == (True, False)
    os.close(descriptor)
    with pytest.raises(FileExistsError):
        host.open_private(path, is_new=True)


def test_a_locked_file_can_be_read_and_renamed(tmp_path):
    with host.lock_file(tmp_path / "old", 0) as descriptor:
        host.write_at(descriptor, b"results", 0)
        assert (tmp_path / "old").read_bytes() == b"results"
        host.replace_file(tmp_path / "old", tmp_path / "new")
        assert [host.is_same_file(descriptor, tmp_path / name) for name in ("old", "new")] == [False, True]


@pytest.mark.parametrize("lock", ["host.lock_file(folder / 'file', 0)", "host.lock_folder(folder)"])
def test_a_lock_excludes_others_until_its_process_dies(tmp_path, lock):
    def take():
        with eval(lock, {"host": host, "folder": tmp_path}):
            pass

    code = "import pathlib, sys; from outrider import host; folder = pathlib.Path(sys.argv[1])\n"
    command = [sys.executable, "-c", f"{code}with {lock}: input('.')", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.read(1) == b"."
        with pytest.raises(TimeoutError):
            take()
        holder.kill()
    take(), take()


def test_a_file_is_replaced_once_its_reader_has_let_go(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    with (tmp_path / "old").open() as reader:
        threading.Timer(0.05, reader.close).start()
        host.replace_file(tmp_path / "new", tmp_path / "old")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "new"}


def test_a_pipe_has_input_once_it_is_written_or_closed():
    reading, writing = os.pipe()
    with FileIO(reading) as reader, FileIO(writing, "w") as writer:
        assert not host.has_input(reader, 0.01)
        writer.write(b"x")
        assert (host.has_input(reader, 60), reader.read(9), host.has_input(reader, 0)) == (True, b"x", False)
        writer.close()
        assert (host.has_input(reader, 60), reader.read(9)) == (True, b"")


def test_the_null_device_is_no_terminal():
    with FileIO(os.devnull) as file:
        assert (host.is_terminal(file), host.has_input(file, 60)) == (False, True)


def test_a_program_is_not_taken_from_the_current_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for path in (place / ("agent.cmd" if IS_WINDOWS else "agent") for place in (tmp_path, folder)):
        path.touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(folder))
    assert Path(host.find_program("agent")).parent == folder
    assert host.find_program("absent") is None


def through_a_batch_file(folder, arguments):
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    (shim := folder / "an agent.cmd").write_text(f'@"{sys.executable}" -IS -c "{code}" %*\n')
    return json.loads(subprocess.run(host.command_line([str(shim), *arguments]), input=b"", capture_output=True).stdout)


@only_on_windows
@settings(max_examples=10)
@given(st.lists(st.text(' \\"&|<>^()!,;=aé', max_size=6), max_size=6))
@example(['model="a b"', "a&echo b", "C:\\folder\\", ""])
def test_a_batch_file_gets_its_arguments_unchanged(tmp_path, arguments):
    assert through_a_batch_file(tmp_path, arguments) == arguments


@only_on_windows
@pytest.mark.xfail(IS_WINE, reason="wine's cmd.exe expands a line again and again, and drops even a lone %")
def test_a_batch_file_gets_percent_signs_unchanged(tmp_path):
    assert through_a_batch_file(tmp_path, ["%OS%", "100%"]) == ["%OS%", "100%"]


@only_on_windows
def test_a_batch_file_can_take_no_line_break():
    with pytest.raises(OSError, match="line break") as refusal:
        host.command_line(["agent.cmd", "two\nlines"])
    assert refusal.value.errno == errno.EINVAL


@only_on_windows
@pytest.mark.parametrize(
    ("folder", "name_chars", "expected"),
    [
        ("C:/a/../b", 10, "C:/a/../b"),
        ("C:/a/../b", 250, r"\\?\C:\b"),
        ("//server/share/a", 250, r"\\?\UNC\server\share\a"),
        (r"\\?\C:\b", 250, r"\\?\C:\b"),
    ],
)
def test_a_path_that_may_grow_too_long_gets_the_prefix(folder, name_chars, expected):
    assert host.with_room(Path(folder), name_chars) == Path(expected)
