"""Progress bars on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Takes how much is done, and the total.
Update = Callable[[int, int], None]


class Progress:
    """Makes progress bars, or silent stand-ins for them."""

    def __init__(self, is_shown: bool | None = None) -> None:
        """By default, bars show if stderr is a terminal."""
        self.is_shown = (sys.stderr is not None and sys.stderr.isatty()) if is_shown is None else is_shown

    @contextmanager
    def bar(self, label: str, *, in_bytes: bool = False) -> Iterator[Update]:
        """A bar that appears with the first update, which any thread may make, and leaves nothing behind."""
        if not self.is_shown:
            yield lambda done, total: None
            return
        from rich import console, progress  # slow to import

        count = progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn()
        columns = progress.TextColumn(label, markup=False), progress.BarColumn(), count, progress.TimeRemainingColumn()
        terminal = console.Console(stderr=True)
        # Output for a terminal is printed above the bar; output for a file must not pass through stderr.
        above = sys.stdout is not None and sys.stdout.isatty() and terminal.is_terminal
        display = progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=above)
        task = display.add_task(label)

        def update(done: int, total: int) -> None:
            display.update(task, completed=done, total=total)
            display.start()

        try:
            yield update
        finally:
            if display.live.is_started:
                display.stop()
