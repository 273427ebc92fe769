"""`outrider batch`."""

import dataclasses
import io
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Annotated

import typer

from outrider.checkpoints import Checkpoint
from outrider.cli import output
from outrider.cli.batch_file import ResultFile, open_results
from outrider.cli.batch_lines import Answer, Format, Job, Line, OwnFormat, Setting, has_failed, parse_lines
from outrider.cli.batch_stamp import hash_flags, hash_model, with_images
from outrider.cli.flags import Model, TemplateKwargs, parse_object
from outrider.cli.loading import load_any
from outrider.cli.reading import open_input, read_lines
from outrider.loading import ModelFiles, Progress, plan_memory
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.service.opening import open_files

# Results wait for those before them, so the window is wide enough to keep the engine busy behind one long answer.
_WINDOW_PER_SEQ = 16


def batch(
    model: Model,
    path: Annotated[
        str,
        typer.Argument(
            metavar="FILE.jsonl",
            help='A request per line: {"prompt": text or token ids} or {"messages": ...}, plus sampling fields and an '
            "id; or OpenAI's batch format. - is standard input.",
        ),
    ],
    *,
    output_path: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the results here, and go on from those it has."),
    ] = None,
    chat_template_kwargs: TemplateKwargs = None,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Run a file of requests, and print a JSON line for each, in order. Flags give the lines' defaults.

    A bad line gives {"line": N, "error": ...}. The rest still run, and the exit status is 1.
    """
    template_kwargs = parse_object("chat_template_kwargs", chat_template_kwargs)
    with open_input(path) as file, ExitStack() as stack:
        files = open_files(model, options)
        if isinstance(files, ModelFiles):
            files.prompts.check_early(params)
        total = _count_requests(file)
        lines, results = parse_lines(read_lines(file)), None
        if output_path not in (None, "-"):
            results = stack.enter_context(open_results(str(output_path), hash_flags(params, template_kwargs)))
            lines = (line and with_images(line) for line in lines)
            results.skip_done(lines)
            options = _with_context(files, options, results.context)
        service = load_any(files, options)
        stack.callback(service.close)
        if results:
            results.begin(hash_model(service, files, options), service.max_context)
        setting = Setting(service, model, params, template_kwargs, is_repeatable=results is not None)
        with Progress(False if file.isatty() else None).bar("Generating") as update:
            summary, num_failed = _run(setting, lines, results, lambda done: update(done, max(total, done)))
    output.note(summary)
    if num_failed:
        raise typer.Exit(1)


def _with_context(files: ModelFiles | Checkpoint, options: EngineOptions, context: int | None) -> EngineOptions:
    """The options that give the context of the results so far. The default one depends on the memory that is free."""
    if context is None or options.max_context:
        return options
    if isinstance(files, ModelFiles) and plan_memory(files, options).capacity.max_context == context:
        return options
    return dataclasses.replace(options, max_context=context)


def _run(
    setting: Setting, lines: Iterable[Line | None], results: ResultFile | None, on_done: Callable[[int], None]
) -> tuple[str, int]:
    """Answers each line. Returns a summary, and how many have failed, in this run or an earlier one."""
    num_before, num_failed = (results.num_done, results.num_failed) if results else (0, 0)
    num_done, num_tokens, began = num_before, 0, time.perf_counter()
    window = _WINDOW_PER_SEQ * setting.service.max_seqs
    format_for = cache(partial(_open_format, setting))

    def start(line: Line) -> Job:
        if isinstance(line.request, Exception):
            raise line.request
        return format_for(line.is_openai).start(line, line.request)

    on_done(num_done)
    for line, outcome in in_order(lines, start, window):
        answer = format_for(line.is_openai).refuse(line, outcome) if isinstance(outcome, Exception) else outcome
        if results:
            results.add(line, answer.record)
        else:
            output.write_json(answer.record)
        num_done += 1
        num_failed += has_failed(answer.record)
        num_tokens += answer.num_tokens
        on_done(num_done)
    before = f" ({num_before:,} from before)" * bool(num_before)
    return (
        f"{output.count(num_done, 'request')}{before}, {num_failed:,} failed | "
        f"output: {output.count(num_tokens, 'token')} in {time.perf_counter() - began:.1f} s"
    ), num_failed


def _open_format(setting: Setting, is_openai: bool) -> Format:
    if not is_openai:
        return OwnFormat(setting)
    from outrider.cli.batch_openai import OpenAiFormat  # slow to import

    return OpenAiFormat(setting)


def in_order(
    lines: Iterable[Line | None], start: Callable[[Line], Job], window: int
) -> Iterator[tuple[Line, Answer | Exception]]:
    """Each line's outcome, as soon as those before it are out. At most `window` lines are held at once."""
    pending: deque[tuple[Line, Job | Exception]] = deque()
    for line in lines:
        if line is not None:
            try:
                pending.append((line, start(line)))
            except Exception as error:  # no line may cost the others their results
                pending.append((line, error))
        while pending and (len(pending) >= window or _has_ended(pending[0][1])):
            yield _wait(*pending.popleft())
    while pending:
        yield _wait(*pending.popleft())


def _has_ended(entry: Job | Exception) -> bool:
    return isinstance(entry, Exception) or entry.has_ended


def _wait(line: Line, entry: Job | Exception) -> tuple[Line, Answer | Exception]:
    try:
        return line, entry if isinstance(entry, Exception) else entry.finish()
    except Exception as error:  # whatever a step raises, the engine goes on to the requests that were waiting
        return line, error


def _count_requests(file: io.FileIO) -> int:
    """How many requests a file has, for the progress bar. 0 for a pipe, which can be read only once."""
    if not Progress().is_shown or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # Windows' pipes claim to seek
        return 0
    position = file.tell()
    total = sum(line is not None for line in read_lines(file))
    file.seek(position)
    return total
