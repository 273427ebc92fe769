"""Runs a server on loopback, and talks to it."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from benchmarks import commands
from benchmarks.errors import BenchmarkError

_HOST = "127.0.0.1"
_PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    log: Path  # its output

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.port}"

    def connect(self) -> HTTPConnection:
        return HTTPConnection(_HOST, self.port, timeout=_PATIENCE_SECONDS)

    def ask(self, path: str, body: object = None) -> Any:
        """A POST if there is a body. Returns the reply's JSON."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(self.connect()) as connection:
                connection.request(method, path, data, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            if response.status != 200:
                raise BenchmarkError(f"{self.url}{path} answered {response.status}: {text[:500]}")
            return json.loads(text)
        except (OSError, HTTPException, ValueError) as error:
            raise BenchmarkError(f"{self.url}{path} gave no usable answer: {error}") from None


@contextmanager
def serve(command: Sequence[object], *, reads_stderr: bool = True) -> Iterator[Server]:
    """Adds `--host` and `--port` to the command, and waits until the server is healthy."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", _HOST, "--port", str(port)]
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "output")).open("wb") as file:
        stderr = file if reads_stderr else subprocess.PIPE
        # Some builds leave a log where they run.
        process = subprocess.Popen(words, cwd=scratch, stdin=subprocess.DEVNULL, stdout=file, stderr=stderr)
        server = Server(port, process.pid, log)
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not _is_healthy(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise commands.failure(words, "did not start", log.read_text(errors="replace"))
                time.sleep(0.05)
            yield server
        finally:
            process.kill()  # it holds nothing that is worth saving
            process.communicate()


def _is_healthy(server: Server) -> bool:
    try:
        server.ask("/health")
    except BenchmarkError:
        return False
    return True
