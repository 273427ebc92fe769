"""A conversation on a terminal."""

import contextlib
import dataclasses
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Protocol

from outrider import host
from outrider.cli import output
from outrider.cli.answer import AnswerPrinter, Message
from outrider.cli.reading import argument_text
from outrider.cli.transcript import Transcripts
from outrider.cli.wording import explain
from outrider.errors import RequestError
from outrider.service import Service

_PROMPT = ">>> "
_COMMANDS = ("/help", "/system", "/save", "/clear", "/exit")
_HELP = """\
/system TEXT  sets the system message; alone, shows it; with "off", removes it
/save FILE    saves the chat as Markdown; in a .jsonl file, for `outrider batch`
/clear        forgets the conversation
/exit         leaves, as Ctrl-D does
Ctrl-C        stops an answer
"""
_EDITOR_HELP = """\
Alt-Enter     starts a new line. A paste is one message, which Enter sends
Up, Ctrl-R    recall and search earlier messages
"""


class _Input(Protocol):
    def read(self) -> str: ...

    def waiting(self) -> contextlib.AbstractContextManager[None]: ...


class _Lines:
    """Reads a line at a time, where stdout is a file or cannot move its cursor."""

    def __init__(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and history
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")

    def read(self) -> str:
        if host.is_terminal(sys.stdout):
            return input(_PROMPT)
        output.note(_PROMPT, end="")  # `input` would put it in the file, among the answers
        return input()

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def chat(service: Service, printer: AnswerPrinter, image_paths: Sequence[str]) -> None:
    """Reads and answers messages until the user leaves. With `--raw`, each is continued on its own."""
    source: _Input
    if has_screen := host.is_terminal(sys.stdout) and os.environ.get("TERM", "").lower() not in ("dumb", "unknown"):
        from outrider.cli.chat_input import Editor  # slow to import

        source = Editor(_PROMPT, _COMMANDS)
    else:
        source = _Lines()
    printer = dataclasses.replace(printer, is_markdown=has_screen and not printer.is_raw)
    session = _Session(service, printer, Transcripts(image_paths), _HELP + _EDITOR_HELP * has_screen)
    output.note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            text = argument_text("A message", source.read())
            if text.strip() in ("/exit", "/quit", "/bye"):
                return
            if text.strip() and not session.obey(text):
                with source.waiting():
                    session.take_turn(text)
        except (EOFError, KeyboardInterrupt) as ending:
            if not has_screen:
                output.note("")
            if isinstance(ending, EOFError):
                return
        except RequestError as error:
            output.note(f"Error: {explain(error)}{' /clear forgets the earlier turns.' if session.history else ''}")


class _Session:
    """The turns so far, and the commands that act on them."""

    def __init__(self, service: Service, printer: AnswerPrinter, transcripts: Transcripts, help_text: str) -> None:
        self.history: list[Message] = []
        self._service, self._printer, self._help = service, printer, help_text
        self._transcripts = transcripts

    def take_turn(self, text: str) -> None:
        printer, history, shown = self._printer, self.history, list[str]()
        try:
            printer.answer(self._service, printer.question(text, history), shown)
        finally:
            # The model remembers what the user saw: half an answer is kept, and a turn with no answer is not.
            if shown and not printer.is_raw:
                history += [printer.message(text, history), {"role": "assistant", "content": "".join(shown)}]

    def obey(self, text: str) -> bool:
        """Runs a command. False if the text is a message, as one that begins with a path is."""
        try:
            match text.strip().split(maxsplit=1):
                case ["/help" | "/?"]:
                    output.aside(self._help)
                case ["/clear"]:
                    self.history.clear()
                case ["/system" | "/save" as name, *_] if self._printer.is_raw:
                    raise RequestError(f"{name} needs a conversation, and --raw has none.")
                case ["/system"]:
                    output.aside(f"{self._printer.system or 'There is no system message.'}\n")
                case ["/system", system]:
                    self._set_system(None if system == "off" else system)
                case ["/save", *name]:
                    self._save("".join(name))
                case [word] if re.fullmatch("/[a-z]+", text) and not self._printer.is_raw:
                    raise RequestError(f"There is no command {word}: see /help. To send it, put a space before it.")
                case _:
                    return False
        except RequestError as error:
            output.note(f"Error: {error}")
        return True

    def _set_system(self, system: str | None) -> None:
        printer = dataclasses.replace(self._printer, system=system)
        with self._service.plan.tokenizing() as most_tokens:  # some templates take none
            self._service.prompts.build(printer.question("Hi"), most_tokens)
        self._printer = printer
        output.note(f"The system message is {'removed' if system is None else 'set'}.")

    def _save(self, name: str) -> None:
        if not self.history:
            raise RequestError("There is nothing to save yet.")
        output.note(f"Saved to {self._transcripts.save(name, [*self._printer.opening, *self.history])}.")
