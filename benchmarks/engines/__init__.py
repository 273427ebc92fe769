"""The engines that are compared, behind one interface."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from benchmarks.works import Work

FLASH_ATTENTION = {"fa on": True, "fa off": False}


@dataclass(frozen=True)
class Run:
    """The timed part of a work."""

    tokens: int
    seconds: float
    counts: dict[str, int] = field(default_factory=dict)  # what else the engine says that it did


Timer = Callable[[Work], Run]  # does the work that it was made for, or less of it, once


class Engine(Protocol):
    name: str

    @property
    def version(self) -> str:
        """With the kernel set, where the engine tells it."""

    def prepare(self, model: str, bits: int) -> None:
        """Makes the files that it reads."""

    def timers(self, model: str, bits: int, work: Work, stack: ExitStack) -> Mapping[str, Timer]:
        """One for each setting that is worth trying, by name, or none if it cannot do the work.

        They are good until `stack` closes.
        """

    def command(self, model: str, bits: int) -> list[object]:
        """Of a process that does `works.MEMORY`, with no more context and sequences than that needs."""
