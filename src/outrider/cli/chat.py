"""A conversation on a terminal."""

import contextlib
import io
import sys

from outrider.cli import output
from outrider.cli.answer import AnswerPrinter, Message
from outrider.cli.reading import argument_text
from outrider.cli.wording import explain
from outrider.errors import RequestError
from outrider.service import Service

_PROMPT = ">>> "


def chat(service: Service, printer: AnswerPrinter) -> None:
    """Reads and answers messages until the user leaves. With `--raw`, each line is continued on its own."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing and history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    output.note("Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves.")
    history: list[Message] = []
    while True:
        try:
            line = _read_line()
            if line.strip() == "/exit":
                return
            if line.strip() == "/clear":
                history.clear()
            elif line.strip():
                _take_turn(service, printer, history, argument_text("A message", line))
        except EOFError:
            output.note("")
            return
        except KeyboardInterrupt:
            output.note("")
        except RequestError as error:
            output.note(f"Error: {explain(error)}{' /clear forgets the earlier turns.' if history else ''}")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    output.note(_PROMPT, end="")  # `input` would put it in the file, among the answers
    return input()


def _take_turn(service: Service, printer: AnswerPrinter, history: list[Message], text: str) -> None:
    shown: list[str] = []
    try:
        printer.answer(service, printer.question(text, history), shown)
    finally:
        # The model remembers what the user saw: half an answer is kept, and a turn with no answer is not.
        if shown and not printer.is_raw:
            history += [printer.message(text, history), {"role": "assistant", "content": "".join(shown)}]
