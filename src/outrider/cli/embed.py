"""`outrider embed`."""

import io
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import typer
from pydantic_core import to_json

from outrider.cli import output
from outrider.cli.flags import Model
from outrider.cli.loading import load_any
from outrider.cli.reading import check_text, open_input, read_lines
from outrider.errors import RequestError
from outrider.options import EngineOptions
from outrider.service import Pooled, need_pooling
from outrider.service.opening import open_files

Lines = list[tuple[int, str]]  # each with its number

_LINES_AT_ONCE = 1024


def embed(
    model: Model,
    path: Annotated[
        str, typer.Argument(metavar="FILE", help="A text per line. With none, or -, standard input is read.")
    ] = "-",
    *,
    dimensions: Annotated[
        int | None, typer.Option("--dimensions", metavar="N", help="Keep only the first N numbers of each vector.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option("--prompt-name", metavar="NAME", help="One of the model's prompts, such as query.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a line that is too long, where it would be an error.")
    ] = False,
    options: EngineOptions,
) -> None:
    """Print each line's vector, as a JSON list on a line of its own."""
    with open_input(path) as file, load_any(open_files(model, options), options) as service:
        run = partial(need_pooling(service).embed, truncate=truncate, dimensions=dimensions, prompt_name=prompt_name)
        run([])  # finds a mistake in the flags, which is no line's
        began, num_lines, num_tokens = time.perf_counter(), 0, 0
        for lines in _batches(file):
            num_tokens += _print_vectors(run, lines)
            num_lines += len(lines)
        seconds = time.perf_counter() - began
    output.note(f"{output.count(num_lines, 'line')}, {output.count(num_tokens, 'token')} in {seconds:.1f} s")


def _batches(file: io.FileIO) -> Iterator[Lines]:
    """The lines, as many as have come. A blank one before a text counts, so that a vector has its line's number."""
    lines: Lines = []
    last = 0
    for line in read_lines(file):
        if line is not None:
            lines += [*((blank, "") for blank in range(last + 1, line[0])), line]
            last = line[0]
        if lines and (line is None or len(lines) >= _LINES_AT_ONCE):
            yield lines
            lines = []
    if lines:
        yield lines


def _print_vectors(run: Callable[[list[str]], Pooled], lines: Lines) -> int:
    """Prints every vector up to the first bad line, and returns how many tokens were read."""
    try:
        pooled = run([check_text(text, "It") for _, text in lines])
    except RequestError as error:
        if len(lines) == 1:
            cause = str(error).removeprefix("input[0]: ").replace("set truncate", "add --truncate")
            raise RequestError(f"Line {lines[0][0]}: {cause}") from None
        half = len(lines) // 2
        return _print_vectors(run, lines[:half]) + _print_vectors(run, lines[half:])
    output.write("".join(f"{to_json(vector.tolist()).decode()}\n" for vector in pooled.values))
    for index in pooled.truncated:
        output.note(f"Line {lines[index][0]} was cut to {output.count(pooled.token_counts[index], 'token')}.")
    return sum(pooled.token_counts)
