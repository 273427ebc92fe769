"""Checks each kernel set and GPU in a process of its own, so that a crash or a hang ends only that one's checks."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider import host
from outrider.doctor.findings import Finding
from outrider.errors import OutriderError

_WORKER = (sys.executable, "-P", "-m", "outrider.doctor.worker")
_CHECK_SECONDS, _GPU_CHECK_SECONDS = 120.0, 600.0  # a GPU's check first compiles its kernels


def examine(kernel_sets: Sequence[str], gpus: Sequence[str], on_progress: Callable[[int, int], None]) -> list[Finding]:
    """`on_progress` gets the checks that are done, and those that are known of so far."""
    findings = [*map(Finding, kernel_sets), *(Finding(device, is_gpu=True) for device in gpus)]

    def on_message() -> None:
        done = sum(len(finding.passed) + len(finding.failed) for finding in findings)
        on_progress(done, done + sum(len(finding.not_run) for finding in findings))

    try:
        with (
            tempfile.TemporaryDirectory(prefix="outrider-", ignore_cleanup_errors=True) as scratch,
            ThreadPoolExecutor(host.usable_cores()) as pool,
        ):
            workers = [_Worker(each, Path(scratch, str(index)), on_message) for index, each in enumerate(findings)]
            try:
                for job in [pool.submit(worker.run) for worker in reversed(workers)]:  # the slowest first
                    host.wait_for_result(job)
            finally:  # after Ctrl-C, the pool would wait for them
                for worker in workers:
                    worker.stop()
    except OSError as error:
        raise OutriderError(f"Cannot run the checks, which need a temporary folder and a process: {error}") from None
    return findings


class _Worker:
    """Fills in a finding from the lines of `worker.py`."""

    def __init__(self, finding: Finding, folder: Path, on_message: Callable[[], None]) -> None:
        self._finding, self._folder, self._on_message = finding, folder, on_message
        self._patience_seconds = _GPU_CHECK_SECONDS if finding.is_gpu else _CHECK_SECONDS
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped, self._lock = False, threading.Lock()
        self._last_words = ""

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._process:
                self._process.kill()

    def run(self) -> None:
        finding = self._finding
        with self._lock:
            if self._is_stopped:
                return
            process = self._process = self._start()
        with process:
            for message in self._messages(process):
                self._take(message)
                self._on_message()
        if (
            process.returncode == 0
            and not finding.not_run
            and (finding.passed or finding.failed or finding.unavailable)
        ):
            return
        when = f"in {finding.not_run[0]}" if finding.not_run else "at its end" if finding.passed else "at its start"
        if self._is_stopped:
            finding.crash = f"hung {when}, for {self._patience_seconds:g} s"
        else:
            cause = host.describe_exit(process.returncode)
            finding.crash = f"crashed {when}: {cause}" + f" ({self._last_words})" * bool(self._last_words)

    def _start(self) -> "subprocess.Popen[bytes]":
        self._folder.mkdir()
        name, is_gpu = self._finding.name, self._finding.is_gpu
        settings = {
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "OUTRIDER_WEIGHT_CACHE": "off",
        }
        return subprocess.Popen(
            [*_WORKER, str(self._folder), *[name] * is_gpu],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._folder,  # where a crash may leave a core file
            env=os.environ | settings | ({} if is_gpu else {"OUTRIDER_ISA": name}),
        )

    def _messages(self, process: "subprocess.Popen[bytes]") -> Iterator[dict[str, Any]]:
        assert process.stdout
        while line := self._within_patience(process.stdout.readline):
            with suppress(ValueError):
                if line.startswith(b'{"'):
                    self._last_words = ""
                    yield json.loads(line)
                    continue
            self._last_words = line.decode(errors="replace").strip() or self._last_words
        self._within_patience(process.wait)

    def _within_patience(self, wait: Callable[[], Any]) -> Any:
        watchdog = threading.Timer(self._patience_seconds, self.stop)
        watchdog.start()
        try:
            return wait()
        finally:
            watchdog.cancel()

    def _take(self, message: dict[str, Any]) -> None:
        finding = self._finding
        match message:
            case {"unavailable": reason}:
                finding.unavailable = reason
            case {"checks": names, "about": about}:
                finding.not_run, finding.about = names, about
            case {"check": name, "problem": problem}:
                finding.not_run.remove(name)
                if problem is None:
                    finding.passed.append(name)
                else:
                    finding.failed[name] = problem
