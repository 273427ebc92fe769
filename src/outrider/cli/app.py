"""The commands, and how each way of ending becomes an exit status."""

from typing import Annotated

import typer

from outrider.cli import cache, output
from outrider.cli.batch import batch
from outrider.cli.bench import bench
from outrider.cli.doctor import doctor
from outrider.cli.embed import embed
from outrider.cli.flags import hide_types, with_flags
from outrider.cli.launch import launch
from outrider.cli.listing import list_models
from outrider.cli.plan import plan
from outrider.cli.pull import pull
from outrider.cli.remove import remove
from outrider.cli.run import run
from outrider.cli.serve import serve
from outrider.cli.train import train_head
from outrider.cli.wording import explain, installed_version
from outrider.errors import OutriderError

_MISTAKE = 2
_OUTPUT_CLOSED = 141  # as a shell reports SIGPIPE, which not every system has


def execute(args: list[str]) -> int:
    """Runs one command line, and returns its exit status."""
    output.prepare_streams()
    command = typer.main.get_command(_build_app())
    hide_types(command)
    try:
        status = command.main(args or ["--help"], prog_name="outrider", standalone_mode=False)
    except output.OutputClosed:
        return _OUTPUT_CLOSED
    except OutriderError as error:
        output.note(f"Error: {explain(error, args)}")
        return _MISTAKE
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        problem = error.format_message()
        stop = "" if problem.endswith((".", "?", ".)")) else "."
        output.note(f"Error: {problem}{stop} See `{context.command_path if context else 'outrider'} --help`.")
        return _MISTAKE
    return int(status or 0) if args else _MISTAKE


def _build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_outrider)
    for command in (run, batch, embed, serve, launch, plan, bench, train_head):
        app.command()(with_flags(command))
    app.command()(with_flags(pull))
    app.command("list")(with_flags(list_models))
    app.command("rm")(with_flags(remove))
    app.command()(doctor)
    caches = typer.Typer(help="Look after a disk cache.")
    for action in (cache.info, cache.prune, cache.clear):
        caches.command()(action)
    app.add_typer(caches, name="cache")
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        output.write(f"outrider {installed_version()}\n")
        raise typer.Exit


def _outrider(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """A fast, repeatable CPU inference engine for hybrid language models."""
