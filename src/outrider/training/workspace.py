"""The output folder. An unfinished run lives in a folder inside it, and a head appears only once it is whole."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from outrider import host
from outrider.checkpoints.files import read_json
from outrider.errors import OptionError, OutriderError
from outrider.loading.trained_head import CONFIG_FILE, WEIGHTS_FILE, WORK_FOLDER, Target
from outrider.models.config import Config

_RECORD_FILE, _TEXT_FILE, _STATE_FILE = "run.json", "text.bin", "state.pt"
_FORMAT, _VERSION = "outrider-training-run", 2
_DEFAULT_MINUTES = 30


@dataclass
class Record:
    """What a resumed run must know, besides the text and the trainer's state."""

    target: Target
    settings: Mapping[str, Any]  # those that may not change
    minutes: float  # the budget
    seconds: float = 0.0  # of it, so far
    texts_begun: int = 0
    is_written: bool = False
    version: int = _VERSION  # in 1, a new head has the shape of that version of a head's folder


class Workspace:
    """The output folder of a run. It holds a lock on it, and touches no file in it but its own."""

    def __init__(self, folder: Path, *, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self._work = folder / WORK_FOLDER
        self.text_path, self.state_path = self._work / _TEXT_FILE, self._work / _STATE_FILE
        if folder.exists() and not folder.is_dir():
            raise OptionError(f"{folder} is a file. --out takes a folder.")
        self._is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(host.lock_folder(folder))
            except TimeoutError:
                raise OptionError(f"Another `outrider train-head` is at work in {folder}.") from None
            self._check()
            self._lock = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_new and not any(self.folder.iterdir()):
            self.folder.rmdir()
        self._lock.close()

    def begin(self, target: Target, settings: Mapping[str, Any], minutes: float | None) -> Record:
        """The unfinished run's record, or a new one."""
        try:
            if values := read_json(self._work / _RECORD_FILE):
                record = self._resume(Config(values, str(self._work), _RECORD_FILE), target, settings)
                self.save(record := replace(record, minutes=minutes or record.minutes))
                return record
        except OutriderError as error:
            if not self._overwrite:
                raise OutriderError(f"{error} Give another --out, or --overwrite to start again.") from None
        self._clear()
        self._work.mkdir(exist_ok=True)
        self.save(record := Record(target, settings, minutes or _DEFAULT_MINUTES))
        return record

    def save(self, record: Record) -> None:
        values = {"format": _FORMAT, **asdict(record)}
        self.write(self._work / _RECORD_FILE, json.dumps(values).encode())

    def write(self, path: Path, data: bytes | memoryview) -> None:
        """Writes a file whole, or not at all."""
        partial = self._work / "partial"
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        host.replace_file(partial, path)

    def publish(self, weights: bytes, config: Mapping[str, Any]) -> None:
        """Writes the head. A kill between its two files leaves a checksum that fails, and a run that resumes."""
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in config.items())
        self.write(self.folder / WEIGHTS_FILE, weights)
        self.write(self.folder / CONFIG_FILE, f"{{\n{lines}\n}}\n".encode())

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def finish(self) -> None:
        self._clear()
        with suppress(OSError):
            self._work.rmdir()

    def _resume(self, config: Config, target: Target, settings: Mapping[str, Any]) -> Record:
        config.text("format", among=(_FORMAT,))
        if (version := config.count("version")) > _VERSION:
            raise OutriderError(f"The unfinished run in {self.folder} is from a later release.")
        earlier, saved = Target.parse(config.section("target")), config.section("settings")
        if not earlier.is_same(target):
            raise OutriderError(f"{self.folder} has an unfinished run for another model, {earlier.name}.")
        if changed := [name for name, value in settings.items() if saved.get(name) != value]:
            raise OutriderError(f"{self.folder} has an unfinished run that differs in its {changed[0]}.")
        seconds = config.number("seconds") if config.get("seconds") else 0.0
        progress = seconds, config.count("texts_begun", least=0), config.flag("is_written", False)
        return Record(
            target, settings, config.number("minutes"), *progress, version if self.state_path.exists() else _VERSION
        )

    def _check(self) -> None:
        if self._overwrite or (self._work / _RECORD_FILE).exists():
            return
        if (self.folder / CONFIG_FILE).exists():
            raise OptionError(f"{self.folder} already holds a head. Give another --out, or --overwrite to replace it.")
        if any(path != self._work for path in self.folder.iterdir()):
            raise OptionError(f"{self.folder} is not empty. Give another --out, or --overwrite to put the head there.")

    def _clear(self) -> None:
        for name in (_RECORD_FILE, _TEXT_FILE, _STATE_FILE, "partial"):
            (self._work / name).unlink(missing_ok=True)
