import errno
import logging
import os
import queue
import socket

import httpx2
import psutil
import pytest

from outrider.server import logs
from tests.server.running import command
from tests.support.systems import needs_signals


def emit(handler, message, at, level=logging.ERROR):
    handler.handle(logging.makeLogRecord({"msg": message, "created": at, "levelno": level}))


def drain(lines):
    return [lines.get().getMessage() for _ in range(lines.qsize())]


def test_a_warnings_repeats_are_counted_once_a_window():
    handler = logs.LimitingHandler(lines := queue.Queue())
    for index in range(1000):
        emit(handler, f"No files\nsocket {index}", 100 + index / 100)
    emit(handler, "Another", 120)
    for _ in range(5):
        emit(handler, "A request", 121, logging.INFO)
    assert drain(lines) == [*(f"No files\nsocket {index}" for index in range(3)), "Another", *["A request"] * 5]
    for _ in range(5):
        emit(handler, "No files", 161)
    handler.close()
    assert drain(lines) == ["997 more times: No files", *["No files"] * 3, "2 more times: No files"]


def test_a_full_queue_drops_lines_and_says_so(monkeypatch):
    monkeypatch.setattr(logs, "MOST_WAITING_LINES", 3)
    handler = logs.LimitingHandler(lines := queue.Queue())
    for index in range(10):
        emit(handler, str(index), 100)
    assert drain(lines) == ["0", "1", "2"]
    emit(handler, "Next", 100)
    assert drain(lines) == ["7 lines were dropped, as nobody read the log.", "Next"]


def test_our_lines_and_the_libraries_warnings_are_all_written_by_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's workers cannot report a lone surrogate
    with (tmp_path / "log").open("wb") as file, logs.logging_to(file.fileno(), logging.Formatter("> %(message)s")):
        logging.getLogger("outrider.server").info("100%s \ud800", "%")
        logging.getLogger("uvicorn.error").info("Started")
        logging.getLogger("asyncio").error("Failed")
    assert (tmp_path / "log").read_text() == "> 100% \\ud800\n> Failed\n"


@needs_signals
def test_a_server_whose_log_nobody_reads_answers_and_stops():
    with command("--threads=1") as (process, server):
        for _ in range(2500):  # more lines than a pipe holds
            assert server.http.post("/v1/messages/count_tokens").status_code == 400
        assert server.http.post("/v1/completions", json={"prompt": "def"}).is_success
        process.terminate()
        assert process.wait(120) == 0
        assert 0 < process.stderr.read().count("count_tokens 400") < 2500


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="it sets another process's limit")
def test_a_server_with_no_file_descriptors_says_so_briefly_and_recovers(tmp_path, monkeypatch):
    # The flood is asyncio's. Uvloop, which comes with Ray, closes such connections in silence.
    (tmp_path / "uvloop.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with command("--threads=1") as (process, server):
        assert server.http.get("/health").is_success
        child = psutil.Process(process.pid)
        child.rlimit(psutil.RLIMIT_NOFILE, (child.num_fds() + 4,) * 2)
        crowd = [socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port)) for _ in range(16)]
        assert "out of system resource" in process.stderr.readline()
        for connection in crowd:
            connection.close()
        assert httpx2.get(f"{server.url}/health", timeout=120, trust_env=False).is_success
        process.terminate()
        log = process.stderr.read()
    assert "more times: socket.accept() out of system resource" in log
    assert log.count(os.strerror(errno.EMFILE)) <= logs.MOST_REPEATS
