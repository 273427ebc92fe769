"""The `--output` file of `outrider batch`, which a later run takes up where it ends."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from outrider import host
from outrider.cli import output
from outrider.cli.batch_lines import Json, Line, has_failed
from outrider.cli.batch_stamp import VERSION, Stamp, hash_line
from outrider.errors import OutriderError

_KEY = "resume"
_OPENING = b'{"%s": "' % _KEY.encode()
_SYNC_SECONDS = 1.0  # about what a power cut loses
_ELSEWHERE = "choose another --output"


class ResultFile:
    """A result for each of the input's first lines, in order. Each has a `Stamp`, so nothing is kept beside the file.

    Call `skip_done`, `begin` and then `add`. Nothing is written until the first two have passed their checks.
    """

    def __init__(self, name: str, descriptor: int, flags: str) -> None:
        self.num_done = self.num_failed = 0  # by earlier runs
        self._name, self._descriptor, self._flags = name, descriptor, flags
        self._stamp: Stamp | None = None  # of this run, but for its line
        self._end_bytes = 0  # of the last whole result
        self._lacks_newline = False
        self._synced_at = time.monotonic()

    @property
    def context(self) -> int | None:
        """The context length of the results so far."""
        return self._stamp.context if self._stamp else None

    def skip_done(self, lines: Iterator[Line | None]) -> None:
        """Takes the lines that have their results out of `lines`, and checks that those are theirs."""
        with _naming(self._name, "read"), open(self._descriptor, "rb", closefd=False) as file:
            for data in file:
                record = _parse(data)
                if record is None and self._is_torn(data):
                    break
                self._check(record or {}, next(filter(None, lines), None))
                self.num_done += 1
                self.num_failed += has_failed(record or {})
                self._end_bytes += len(data)
                self._lacks_newline = not data.endswith(b"\n")

    def begin(self, model: str, context: int) -> None:
        """Checks that this model wrote the results so far, and drops a last line that a kill tore."""
        if self._stamp and self._stamp.context != context:
            raise OutriderError(
                f"{self._name} was written with a context of {self._stamp.context} tokens, not {context}. Give that as "
                f"--max-context, or {_ELSEWHERE}."
            )
        if self._stamp and self._stamp.model != model:
            raise OutriderError(
                f"{self._name} was written with another model, tokenizer, chat template, storage format, arithmetic "
                f"or operating system, so its tokens would not be this run's. Run it as it was begun, or {_ELSEWHERE}."
            )
        self._stamp = Stamp(model, context, self._flags, "")
        with _naming(self._name, "write"):
            if os.fstat(self._descriptor).st_size > self._end_bytes:
                os.ftruncate(self._descriptor, self._end_bytes)
        if self._lacks_newline:
            self._append(b"\n")

    def add(self, line: Line, record: Json) -> None:
        assert self._stamp
        stamp = self._stamp._replace(line=hash_line(line))
        self._append(output.json_line({_KEY: str(stamp), **record}).encode())

    def sync(self) -> None:
        with _naming(self._name, "write"):
            os.fsync(self._descriptor)
        self._synced_at = time.monotonic()

    def _append(self, data: bytes) -> None:
        try:
            host.write_at(self._descriptor, data, self._end_bytes)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._end_bytes)
            advice = "Its results are kept, and the same command goes on from them."
            raise OutriderError(f"Cannot write {self._name}: {error.strerror}. {advice}") from None
        self._end_bytes += len(data)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def _is_torn(self, data: bytes) -> bool:
        """Whether it is the start of a result, and the file's end. After a power cut, zeros may follow it."""
        start = data.rstrip(b"\0")[: len(_OPENING)]
        return not data.endswith(b"\n") and _OPENING.startswith(start) and bool(start or self.num_done)

    def _check(self, record: Json, line: Line | None) -> None:
        name, number, text = self._name, self.num_done + 1, str(record.get(_KEY))
        restore = f"delete the results from line {number} on, or {_ELSEWHERE}"
        if (stamp := Stamp.parse(text)) is None:
            if text[:1] == "v" and text[1:2].isdigit() and not text.startswith(f"{VERSION}-"):
                raise OutriderError(f"{name} was written by a newer Outrider. Upgrade, or {_ELSEWHERE}.")
            if number == 1:
                raise OutriderError(f"{name} exists, and `batch --output` did not write it. Move it, or {_ELSEWHERE}.")
            raise OutriderError(f"Line {number} of {name} is damaged. Restore it, {restore}.")
        if self._stamp and stamp[:3] != self._stamp[:3]:
            raise OutriderError(f"Line {number} of {name} is from another batch. Remove it, {restore}.")
        if stamp.flags != self._flags:
            raise OutriderError(
                f"{name} was written with other sampling flags or --chat-template-kwargs. Run it as it was begun, or "
                f"{_ELSEWHERE}."
            )
        if line is None:
            raise OutriderError(f"{name} has more results than the input has requests. Restore those, {restore}.")
        if stamp.line != hash_line(line):
            what = f"Line {line.number} of the input{', or an image that it names,' * bool(line.images)}"
            raise OutriderError(f"{what} is not what line {number} of {name} answers. Restore it, {restore}.")
        self._stamp = stamp


@contextmanager
def open_results(name: str, flags: str) -> Iterator[ResultFile]:
    """Opens or makes the file, and keeps other runs out of it. `flags` is their hash."""
    path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111, as Path raises for an unknown user
    with ExitStack() as stack:
        with _naming(name, "write"):
            if path.exists() and not path.is_file():
                raise OutriderError(f"--output must be a plain file, to be read again, and {name} is not one.")
            path.open("ab").close()  # with the usual permissions, where the lock would make it private
            try:
                descriptor = stack.enter_context(host.lock_file(path, 0))
            except TimeoutError:
                raise OutriderError(f"Another batch is writing {name}. Let it end, or {_ELSEWHERE}.") from None
        results = ResultFile(name, descriptor, flags)
        yield results
        results.sync()


def _parse(data: bytes) -> Json | None:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


@contextmanager
def _naming(name: str, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutriderError(f"Cannot {verb} {name}: {error.strerror}.") from None
