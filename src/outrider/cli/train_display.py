"""What `outrider train-head` shows while it runs, and at its end."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich import console, progress

from outrider import host
from outrider.cli import output
from outrider.loading import Progress
from outrider.training.acceptance import DEPTH
from outrider.training.report import CurvePoint, Observer, Report

_LINES_WHILE_WRITING = 12  # per budget, where there is no bar


class _Display:
    """A training run's progress: a line for each evaluation and, on a terminal, a bar of the time."""

    def __init__(self, bar: progress.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Starting", total=None, left="")
        self._last: CurvePoint | None = None
        self._budget = self._next_line = 0.0

    def begin(self, budget_seconds: float) -> None:
        self._budget, self._next_line = budget_seconds, budget_seconds / _LINES_WHILE_WRITING
        self._bar.update(self._task, total=budget_seconds)

    def note(self, message: str) -> None:
        output.note(message)

    def writing(self, seconds: float, num_tokens: int) -> None:
        self._show(seconds, f"Writing: {num_tokens:,} tokens")
        if self._bar.disable and seconds >= self._next_line:
            self._next_line = seconds + self._budget / _LINES_WHILE_WRITING
            output.note(f"{seconds / 60:5.1f} min: {num_tokens:,} tokens written")

    def training(self, seconds: float, loss: float, last: CurvePoint) -> None:
        self._show(seconds, f"Training: loss {loss:.3f}, held-out acceptance {last.acceptance[0]:.1%}")
        if last is not self._last:
            self._last = last
            shown = "" if last.loss is None else f", loss {last.loss:.3f}"
            output.note(
                f"{last.minutes:5.1f} min: step {last.steps:,}{shown}, held-out acceptance {last.acceptance[0]:.1%}"
            )

    def _show(self, seconds: float, text: str) -> None:
        minutes, rest = divmod(max(0, round(self._budget - seconds)), 60)
        self._bar.update(self._task, completed=seconds, description=text, left=f"{minutes}:{rest:02} left")


@contextmanager
def watching() -> Iterator[Observer]:
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[left]}"),
    )
    terminal, is_hidden = console.Console(stderr=True), not Progress().is_shown
    bar = progress.Progress(*columns, console=terminal, transient=True, disable=is_hidden, refresh_per_second=1)
    with nullcontext() if is_hidden else bar:
        yield _Display(bar)


def write_report(report: Report, model: str, folder: str) -> None:
    output.write(
        f"Trained for {report.minutes:.1f} minutes, on {report.num_tokens:,} tokens. "
        f"The head scores {report.vocab_size:,} tokens.\n"
    )
    if report.kept is not report.curve[-1]:
        output.write("Training did not improve on the first head, so the folder holds that one's weights.\n")
    output.write(f"\nHeld-out greedy acceptance, in drafts of {DEPTH}:\n")
    rows = [(str(depth), f"{share:.1%}") for depth, share in enumerate(report.kept.acceptance, 1)]
    output.write_table(("depth", "accepted"), rows, numeric=(0, 1))
    if trial := report.trial:
        output.write(
            f"\nSpeed-up on {output.count(trial.num_prompts, 'held-out prompt')}: "
            f"{trial.drafted_rate / trial.plain_rate:.2f}x "
            f"({trial.plain_rate:,.1f} to {trial.drafted_rate:,.1f} tokens/s), with "
            f"{'the same tokens' if trial.is_exact else 'OTHER TOKENS, which is a fault in Outrider'}.\n"
        )
    output.write(f"\nUse it with: {host.as_typed(['outrider', 'run', model, '--draft-head', folder])}\n")
