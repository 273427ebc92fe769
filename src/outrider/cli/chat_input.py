"""Where a chat's messages are typed, on a terminal that can edit them."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.shortcuts import CompleteStyle

from outrider import host
from outrider.cli import output

HISTORY_VARIABLE = "OUTRIDER_HISTORY"


class Editor:
    """Reads messages of one or more lines. A paste stays in the message, line ends and all, until Enter sends it."""

    def __init__(self, prompt: str, commands: Sequence[str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            prompt,
            prompt_continuation="... ",
            history=_open_history(),
            key_bindings=keys,
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
        )

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
        return self._session.prompt()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Keeps what is typed or pasted off the screen, for the next `read`."""
        terminal = self._session.output
        try:
            with host.without_echo(sys.stdin.fileno()):
                terminal.enable_bracketed_paste()
                terminal.flush()
                yield
        finally:
            terminal.disable_bracketed_paste()
            terminal.flush()


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not cost the message
            super().store_string(string)


def _open_history() -> History:
    setting = os.environ.get(HISTORY_VARIABLE, "")
    if setting.lower() in ("off", "0"):
        return InMemoryHistory()
    path = Path(os.path.expanduser(setting)) if setting else platformdirs.user_state_path("outrider") / "history"  # noqa: PTH111
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(host.open_private(path))
    except OSError as error:
        output.note(f"Messages are not kept for the next chat, as {path} cannot be written: {error.strerror}.")
        return InMemoryHistory()
    return _History(path)
