"""What a run tells while it works, and at its end."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from outrider.training.trial import Trial


class CurvePoint(NamedTuple):
    """One evaluation, on the curve of a training run."""

    minutes: float
    steps: int
    loss: float | None
    acceptance: list[float]  # on the held-out texts, by depth


class Observer(Protocol):
    """Takes a run's progress, to show it."""

    def begin(self, budget_seconds: float) -> None: ...

    def note(self, message: str) -> None: ...

    def writing(self, seconds: float, num_tokens: int) -> None: ...

    def training(self, seconds: float, loss: float, last: CurvePoint) -> None: ...


@dataclass(frozen=True)
class Report:
    """What a finished run has made."""

    minutes: float
    num_tokens: int
    vocab_size: int
    curve: list[CurvePoint]
    kept: CurvePoint  # the last, unless the head that the run started from was better
    trial: Trial | None
