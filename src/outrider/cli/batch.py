"""`outrider batch`."""

import dataclasses
import io
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import typer

from outrider.cli import output
from outrider.cli.flags import Model, TemplateKwargs, parse_object
from outrider.cli.loading import load
from outrider.cli.reading import open_input, read_lines
from outrider.cli.request_lines import read_fields, take_prompt
from outrider.cli.wording import explain
from outrider.errors import OutriderError
from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.results import Result
from outrider.sampling import SamplingParams
from outrider.service import Generation, GenerationRequest, Service

# Results wait for those before them, so the window is wide enough to keep the engine busy behind one long answer.
_WINDOW_PER_SEQ = 16


def batch(
    model: Model,
    path: Annotated[
        str,
        typer.Argument(
            metavar="FILE.jsonl",
            help='A request per line: {"prompt": text or token ids} or {"messages": ...}, plus sampling fields. '
            "- is standard input.",
        ),
    ],
    *,
    chat_template_kwargs: TemplateKwargs = None,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Run a file of requests, and print a JSON line for each, in order. Flags give the lines' defaults.

    A bad line gives {"line": N, "error": ...}. The rest still run, and the exit status is 1.
    """
    template_kwargs = parse_object("chat_template_kwargs", chat_template_kwargs)
    with open_input(path) as file:
        files = ModelFiles(model, options.chat_template, options.revision)
        files.prompts.check_early(params)
        total = _count_requests(file)
        progress = Progress(False if file.isatty() else None)
        with load(files, options) as service, progress.bar("Generating") as update:
            began = time.perf_counter()
            num_done = num_failed = num_tokens = 0
            start = partial(_start, service, params, template_kwargs)
            update(0, total)
            for number, outcome in in_order(read_lines(file), start, _WINDOW_PER_SEQ * service.plan.capacity.max_seqs):
                if isinstance(outcome, Result):
                    output.write_json(dataclasses.asdict(outcome))
                    num_tokens += len(outcome.token_ids)
                else:
                    output.write_json({"line": number, "error": _describe(outcome, model)})
                    num_failed += 1
                num_done += 1
                update(num_done, max(total, num_done))
            seconds = time.perf_counter() - began
    output.note(
        f"{output.count(num_done, 'request')}, {num_failed:,} failed | "
        f"output: {output.count(num_tokens, 'token')} in {seconds:.1f} s"
    )
    if num_failed:
        raise typer.Exit(1)


def in_order(
    lines: Iterable[tuple[int, str] | None], start: Callable[[str], Generation], window: int
) -> Iterator[tuple[int, Result | Exception]]:
    """Each line's outcome, as soon as those before it are out. At most `window` lines are held at once."""
    pending: deque[tuple[int, Generation | Exception]] = deque()
    for line in lines:
        if line is not None:
            number, text = line
            try:
                pending.append((number, start(text)))
            except Exception as error:  # no line may cost the others their results
                pending.append((number, error))
        while pending and (len(pending) >= window or _has_ended(pending[0][1])):
            yield _wait(*pending.popleft())
    while pending:
        yield _wait(*pending.popleft())


def _has_ended(entry: Generation | Exception) -> bool:
    return isinstance(entry, Exception) or entry.has_ended


def _wait(number: int, entry: Generation | Exception) -> tuple[int, Result | Exception]:
    try:
        return number, entry if isinstance(entry, Exception) else entry.result()
    except Exception as error:  # whatever a step raises, the engine goes on to the requests that were waiting
        return number, error


def _start(
    service: Service, defaults: SamplingParams, template_kwargs: Mapping[str, Any] | None, line: str
) -> Generation:
    fields = read_fields(line)
    prompt = take_prompt(fields, template_kwargs)
    return service.submit(GenerationRequest([prompt], dataclasses.replace(defaults, **fields)))[0]


def _describe(error: Exception, model: str) -> str:
    if isinstance(error, OutriderError):
        return explain(error, [model], [EngineOptions])  # in a file, sampling options go by their fields' names
    return f"The request failed with {type(error).__name__}: {error}"


def _count_requests(file: io.FileIO) -> int:
    """How many requests a file has, for the progress bar. 0 for a pipe, which can be read only once."""
    if not Progress().is_shown or file.isatty() or not file.seekable():
        return 0
    position = file.tell()
    total = sum(line is not None for line in read_lines(file))
    file.seek(position)
    return total
