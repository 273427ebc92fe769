"""The engines that are compared, behind one interface."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from benchmarks.works import Work

Timer = Callable[[Work], float]  # does the work once, and returns the seconds of its timed part

FLASH_ATTENTION = {"fa on": True, "fa off": False}


class Engine(Protocol):
    name: str

    @property
    def version(self) -> str:
        """With the kernel set, where the engine tells it. Ask after a run: some tell only with a result."""

    def prepare(self, model: str, bits: int) -> None:
        """Makes the files that `load` reads."""

    def load(self, model: str, bits: int) -> AbstractContextManager[Mapping[str, Timer]]:
        """A timer for each setting that is worth trying, by name. They are good until the context ends."""
