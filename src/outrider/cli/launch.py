"""`outrider launch`. The server runs on a thread of this process, so it cannot outlive the command."""

import os
import re
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from outrider.checks import shown
from outrider.cli import output
from outrider.cli.flags import Model, TemplateKwargs, parse_object
from outrider.cli.launch_agents import AGENTS, Endpoint
from outrider.cli.loading import load
from outrider.errors import OptionError, OutriderError
from outrider.host import Foreground, find_program
from outrider.loading import ModelFiles
from outrider.loading.card import read_card
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.defaults import Defaults
from outrider.server.options import ServerOptions
from outrider.service.opening import open_files

_NAMES = ", ".join(AGENTS)


def launch(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help=f"One of: {_NAMES}.")],
    model: Model,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="-- ARGUMENTS", help="They go to the agent, unchanged.")
    ] = None,
    *,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Add the server's log to this file.")] = None,
    chat_template_kwargs: TemplateKwargs = None,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Run a coding agent on a model, with a server that lasts as long as the agent does.

    The agent's own settings stay as they are. Sampling options are defaults for what it leaves unset.
    """
    program = _find(agent)
    defaults = Defaults(parse_object("chat_template_kwargs", chat_template_kwargs) or {}, params)
    title, least_context = AGENTS[agent].title, AGENTS[agent].least_context
    with (
        ExitStack() as to_the_end,
        _open_log(log) as log_file,
        _serving(_open_chat_model(model, options, params), options, defaults, log_file) as endpoint,
        tempfile.TemporaryDirectory(prefix="outrider-", ignore_cleanup_errors=True) as folder,
    ):
        if endpoint.context < least_context:
            output.note(
                f"Warning: the context is {endpoint.context:,} tokens, and {title} needs about {least_context:,}. "
                "Raise --max-context, if the model and the memory allow."
            )
        try:
            setup = AGENTS[agent].set_up(endpoint, program, arguments or [], Path(folder))
            # People leave an agent with several Ctrl-Cs. One too many must not cut the cache's flush short.
            foreground = to_the_end.enter_context(Foreground())
            status = foreground.run([program, *setup.arguments], os.environ | _no_proxy() | setup.environment)
        except OSError as error:
            raise OutriderError(f"Cannot start {program}: {error.strerror}.") from None
    raise typer.Exit(status)


def _find(agent: str) -> str:
    if agent not in AGENTS:
        raise OutriderError(f"There is no agent {shown(agent)}. Choose one of: {_NAMES}.")
    if program := find_program(agent):
        return program
    title, installation = AGENTS[agent].title, AGENTS[agent].installation
    raise OutriderError(f"{title} was not found: there is no `{agent}` on the PATH. Install it with: {installation}")


def _open_log(path: Path | None) -> BinaryIO:
    try:
        return (path or Path(os.devnull)).open("ab")
    except OSError as error:
        raise OptionError(f"Cannot write the log to {path}: {error.strerror}.") from None


def _open_chat_model(model: str, options: EngineOptions, params: SamplingParams) -> ModelFiles:
    files = open_files(model, options)
    if not isinstance(files, ModelFiles) or files.prompts.template is None:
        raise OutriderError(f"{files.name} is not a chat model, which an agent needs.")
    files.prompts.check_early(params)
    return files


@contextmanager
def _serving(files: ModelFiles, options: EngineOptions, defaults: Defaults, log: BinaryIO) -> Iterator[Endpoint]:
    """Loads the model, and serves it on a free port of loopback to whoever has a new key."""
    from outrider.server.listener import Server, bind, url_of  # FastAPI is slow to import
    from outrider.server.logs import logging_to
    from outrider.server.served import OneModel
    from outrider.server.worker import Worker

    key, name = secrets.token_hex(24), _short_name(files.name)
    settings = ServerOptions(port=0, api_key=key, drain_seconds=0)
    with bind(settings) as listener, closing(Worker(load(files, options))) as worker:
        server = Server(listener, OneModel(worker, name, read_card(files)), settings, defaults)
        thread = threading.Thread(target=server.serve_until_stopped, name="outrider-server")
        endpoint = Endpoint(url_of(listener), key, name, worker.model_info.max_context, worker.model_info.sees_images)
        with logging_to(log.fileno(), output.LogFormatter("%(asctime)s %(message)s", "%H:%M:%S")):
            thread.start()
            try:
                yield endpoint
            finally:
                server.handle_exit(signal.SIGTERM, None)
                thread.join()


def _short_name(model: str) -> str:
    """A name that is safe in any agent's settings, where a slash may set off a provider."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", Path(model).name).strip("-.") or "model"


def _no_proxy() -> dict[str, str]:
    """Keeps the agent's requests from a proxy, which would see them and could not reach this machine's loopback."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return dict.fromkeys(("no_proxy", "NO_PROXY"), hosts if hosts == "*" else f"{hosts or 'localhost'},127.0.0.1")
